"""What is done with a model after its training: talking to it, and exporting it."""

from .exporting import Export, export_model

__all__ = ["Export", "export_model"]
