"""A pytest plugin that reports each test as it starts and ends, so that a run which is cut off keeps its results."""

from pathlib import Path

import pytest

from .events import Events


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--events-folder", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Recorder(Events(config.getoption("events_folder"))))


class _Recorder:
    def __init__(self, events: Events) -> None:
        self._events = events

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._events.write("test", name=report.nodeid, result="failed", text=report.longreprtext)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            self._events.write("test", name=item.nodeid, result="not run", text="")

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._events.write("test", name=nodeid, result="unfinished", text="")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        # That of a skip is its file, line and reason.
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._events.write("test", name=report.nodeid, result=report.outcome, text=text)
