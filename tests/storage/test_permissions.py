"""Whatever a run writes can be read by all whom the umask allows."""

import os
from pathlib import Path

import pytest
import tiny

from ding_llm import recipes
from ding_llm.trained import export_model


@pytest.mark.parametrize(("umask", "lora"), [(0o022, []), pytest.param(0o007, ["lora.rank=2"], marks=pytest.mark.slow)])
def test_runs_and_exports_follow_the_umask(umask, lora, make_cfg):
    rows = tiny.write_jsonl("rows.jsonl", tiny.rows(2))
    cfg = make_cfg(f"data.path={rows}", f"eval.path={rows}", "train.steps=1", *lora)
    previous = os.umask(umask)
    try:
        recipes.train(cfg)
        export_model("run", "exported", merged=not lora)
    finally:
        os.umask(previous)
    paths = [path for folder in ("run", "exported") for path in (Path(folder), *Path(folder).rglob("*"))]
    assert sum(path.suffix == ".safetensors" for path in paths) == 4
    modes = {path: path.stat().st_mode & 0o777 for path in paths if path.name != ".lock"}
    assert modes == {path: (0o777 if path.is_dir() else 0o666) & ~umask for path in modes}
