"""What a release has exported stays importable from the same place."""

import json
from importlib import import_module
from pathlib import Path

import pytest

RELEASED = json.loads((Path(__file__).parent / "fixtures/public_names.json").read_text())


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_are_still_there(module):
    names = RELEASED[module].split()
    assert names and [name for name in names if not hasattr(import_module(module), name)] == []
