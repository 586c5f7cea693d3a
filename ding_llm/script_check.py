"""The former home of `check_script`."""

from ding_llm.checks import check_script

__all__ = ["check_script"]
