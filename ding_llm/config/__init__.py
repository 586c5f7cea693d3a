"""The one typed config of a run."""

from .loading import ConfigLike, load_config
from .schema import Config

__all__ = ["Config", "ConfigLike", "load_config"]
