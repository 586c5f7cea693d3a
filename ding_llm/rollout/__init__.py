"""Engines, which sample from a model."""

from .engine import Completion, Engine, Request, generate

__all__ = ["Completion", "Engine", "Request", "generate"]
