"""The policy, and the algorithms that train it."""

from .llm_policy import LLMPolicy

__all__ = ["LLMPolicy"]
