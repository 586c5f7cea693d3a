"""Reads the README and the pages under docs/."""

import re
from pathlib import Path

from ding_llm.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_BLOCK = re.compile(r"^( *)(```+|~~~+)(.*)\n((?s:.*?))^ *\2$", re.MULTILINE)


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """The language and code of each fenced block, also of one within a list."""
    found = _BLOCK.findall(read(page))
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, _, language, code in found]


def prose(page):
    return _BLOCK.sub("", read(page))


def section(page, heading):
    """The prose from a heading to the next one."""
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#|\Z)", prose(page), re.MULTILINE | re.DOTALL)[1]


def spans(text):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", text)]


def table_rows(text):
    """The cells of each row of each table, without the headers."""
    bodies = re.findall(r"^\|[-|]+\|\n((?:\|.*\n)+)", text, re.MULTILINE)
    lines = [line for body in bodies for line in body.splitlines()]
    return [[cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in lines]


def expanded(name):
    """`a_{b,c}` is a_b and a_c."""
    choice = re.search(r"\{(.*?)\}", name)
    if not choice:
        return [name]
    return [full for word in choice[1].split(",") for full in expanded(name.replace(choice[0], word, 1))]


def documented_metrics():
    """The names in the first column of the tables of metrics.md, with their placeholders."""
    rows = table_rows(read("docs/reference/metrics.md"))
    return {name for row in rows for span in spans(row[0]) for name in expanded(span)}


def file_name(code):
    """The file that a block's first line names, or None."""
    found = re.match(r"# (\w+\.(?:py|yaml))\n", code)
    return found[1] if found else None


FILES = {file_name(code): code for page in PAGES for _, code in blocks(page) if file_name(code)}


def check_command(words):
    """Checks that all that a command names exists, for those that no test can afford to run."""
    program, *arguments = words
    if program == "make":
        variables = dict(word.split("=", 1) for word in arguments if "=" in word)
        targets = {word for word in arguments if "=" not in word}
        assert targets <= set(re.findall(r"^([\w-]+):", read("Makefile"), re.MULTILINE))
        if "demo" in arguments:
            check_command(
                ["python", f"demos/{variables.get('DEMO', 'arithmetic')}.py", *variables.get("ARGS", "").split()]
            )
    elif program == "pip":
        wanted = {extra for listed in re.findall(r"\[(.*?)\]", " ".join(arguments)) for extra in listed.split(",")}
        assert arguments[0] == "install" and wanted <= extras()
    elif Path(program).name == "python":
        assert (ROOT / arguments[0]).is_file() or arguments[0] in FILES
        load_config(None, arguments[1:])
    else:
        assert Path(program).name == "jupyter", f"Cannot check the command {words}."
        assert all((ROOT / path).exists() for path in arguments[1:])


def extras():
    return set(re.findall(r'"([\w-]+)": \[', read("setup.py").partition("extras_require")[2].partition("}")[0]))
