"""The demos' problems, settings and report. They are in ding_llm/demo.py, so that `ding-llm demo` has them too."""

from ding_llm.demo import SETTINGS, make_problems, report

__all__ = ["SETTINGS", "make_problems", "report"]
