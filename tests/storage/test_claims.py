"""The locks that keep this machine's other processes out of a run's folder."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ding_llm import InputError
from ding_llm.storage.run_folder import claim

HOLD = "import pathlib, ding_llm.storage.run_folder as m; held = m.claim(pathlib.Path('other')); print(); input()"


def test_only_the_claims_that_live_keep_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def files():
        return set(tmp_path.rglob("ding-llm-*.lock"))

    mine = claim(Path("mine"))
    with subprocess.Popen([sys.executable, "-u", "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        living = files()
        for number in range(3):
            claim(Path(f"ended{number}"))
        with pytest.raises(InputError, match="Another run is using"):
            claim(Path("other"))
        assert len(living) == 2 and files() == living
        other.kill()
    assert claim(Path("mine")) is mine and files() == {Path(mine.lock_file)}
