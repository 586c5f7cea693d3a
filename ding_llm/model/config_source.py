"""A model of which only the config is read."""

from typing import Any

from .source import ModelSource


class ConfigSource(ModelSource):
    """Enough for arithmetic on a model's sizes. It has no tokenizer, so a folder with a config.json will do."""

    def _read_tokenizer(self, path: str) -> Any:
        return None

    def _read_processor(self, paths: list[str], keeps_template: bool) -> None:
        """It has no processor either."""
