"""From a command's words to its config."""

from pathlib import Path
from typing import TYPE_CHECKING

from ding_llm.errors import InputError

if TYPE_CHECKING:
    from ding_llm.config import Config

EXAMPLE_MODEL = "model.path=HuggingFaceTB/SmolLM2-135M-Instruct"


def split(words: list[str]) -> tuple[str | None, list[str]]:
    """The config file, if the first word names one, and the settings."""
    if not words:
        return None, []
    key, equals, _ = words[0].partition("=")
    if equals and "/" not in key:
        return None, words
    return words[0], words[1:]


def load(command: str, file: str | None, settings: list[str], needs_data: bool = True) -> "Config":
    """The config of a command, which must name a model and data."""
    from ding_llm.config import load_config

    cfg = load_config(file or _config_to_resume(settings), settings)
    other_data = cfg.evaluates if command == "eval" else cfg.data.rollouts_path
    has_data = cfg.data.path or cfg.data.tasksets or cfg.env or other_data
    example = f"{EXAMPLE_MODEL} {'eval.path=test' if command == 'eval' else 'data.path=problems'}.jsonl"
    for key, value in (("model.path", cfg.model.path), ("data.path", has_data or not needs_data)):
        if not value:
            raise InputError(f"{key} is not set. Run, for example: ding-llm {command} {example}")
    return cfg


def _config_to_resume(settings: list[str]) -> str | None:
    """The stored config of the run that `out=... resume=true` names, if there is one."""
    from ding_llm.config import load_config

    # Only these two are read, as the others may pick entries of the run's own lists.
    asked = load_config(None, [word for word in settings if word.partition("=")[0].strip() in ("out", "resume")])
    saved = Path(asked.out, "config.yaml").expanduser()
    return str(saved) if asked.resume and saved.is_file() else None


def config_of(folder: Path) -> str:
    """The config file of a run folder."""
    if (folder / "config.yaml").exists():
        return str(folder / "config.yaml")
    run = next((parent for parent in folder.parents[:2] if (parent / "config.yaml").exists()), None)
    command = f"{run} model.path={folder}" if run else f"model.path={folder} eval.path=test.jsonl"
    raise InputError(f"{folder} is no run folder, as it has no config.yaml. For a model, run: ding-llm eval {command}")
