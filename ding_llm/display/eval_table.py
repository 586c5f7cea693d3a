"""An evaluation's figures, for the terminal."""

import re
from collections.abc import Mapping
from typing import Any

_COUNTS = ("problems", "samples", "unscored", "failed_rewards", "truncated", "rows", "dropped_rows", "truncated_rows")


def training_data_note(output: Mapping[str, Any]) -> str:
    """The words that follow a score which is not wholly held out."""
    if not (count := output.get("in_training_data")):
        return ""
    return f" (not held out: {count} of {output.get('problems', output.get('rows'))} are training data)"


def as_table(output: Mapping[str, Any]) -> str:
    """An evaluation's output as text, with a block for each of its sets."""
    names = [key.removesuffix("/problems") for key in output if key.endswith("/problems")]
    blocks = [_block(name, output) for name in names or [""]]
    if len(names) > 1 and output["reward"] is not None:
        blocks.append(f"Mean of the sets: {output['reward']:.3f}{training_data_note(output)}")
    return "\n\n".join(blocks)


def _block(name: str, output: Mapping[str, Any]) -> str:
    """The counts and scores of one set. A lone set has no name."""
    prefix = f"{name}/" if name else ""
    figures = {key.removeprefix(prefix): value for key, value in output.items() if key.startswith(prefix)}
    counts = ", ".join(f"{figures[key]} {key.replace('_', ' ')}" for key in _COUNTS if key in figures)
    lines = [f"{name or 'Evaluation'}: {counts}{training_data_note(figures)}"]
    for key, value in figures.items():
        if value is not None and re.fullmatch(r"(mean|pass)@\d+|greedy_reward|loss|rewards/.*", key):
            low, high = figures.get(f"{key}_low"), figures.get(f"{key}_high")
            interval = "" if low is None else f"   95% interval {low:.3f} to {high:.3f}"
            lines.append(f"  {key:<24}{value:7.3f}{interval}")
    return "\n".join(lines)
