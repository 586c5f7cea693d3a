"""Rewrites the tables of keys in reference/names.md. Run it after a change to ding_llm/config/foreign_keys.py."""

import re
from pathlib import Path

from ding_llm.config.foreign_keys import TRL, VERL, Row

PAGE = Path(__file__).parent / "reference/names.md"


def page() -> str:
    """The page as it should be, with a table after each of its two marks."""
    text = PAGE.read_text(encoding="utf-8")
    for library, rows in {"TRL": TRL, "verl": VERL}.items():
        mark = f"<!-- names_page.py writes this table of {library}'s keys. -->\n\n"
        before, after = text.split(mark)
        text = before + mark + _table(rows) + re.sub(r"\A(\|.*\n)+", "", after)
    return text


def _table(rows: list[Row]) -> str:
    lines = [f"| {_listed(theirs)} | {_listed(ours) or 'none'} | {note}".rstrip() + " |" for theirs, ours, note in rows]
    return "\n".join(["| their key | in ding_llm | notes |", "|---|---|---|", *lines, ""])


def _listed(keys: list[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
