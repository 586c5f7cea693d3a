"""How a child process gets its job and reports back: JSON files in a folder of its own."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

JOB_FILE, EVENTS_FILE = "job.json", "events.jsonl"


class Events:
    """A child's reports. Each is written at once, so it survives if the process is killed."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def write(self, kind: str, **values: Any) -> None:
        with (self.folder / EVENTS_FILE).open("a", encoding="utf-8") as file:
            print(json.dumps({"kind": kind, **values}), file=file)

    def read(self) -> list[dict[str, Any]]:
        path = self.folder / EVENTS_FILE
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        whole_lines = text.split("\n")[:-1]
        return [json.loads(line) for line in whole_lines]


def run_job(work: Callable[[dict[str, Any], Events], None]) -> None:
    """The `main` of a child process."""
    events = Events(Path(sys.argv[1]))
    try:
        work(json.loads((events.folder / JOB_FILE).read_text(encoding="utf-8")), events)
    except Exception as error:
        events.write("error", text="".join(traceback.format_exception(error, limit=-6)))
        os._exit(1)  # A thread that the work has left could keep the process alive.


def versions(*packages: str) -> dict[str, str]:
    found = {}
    for package in packages:
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found
