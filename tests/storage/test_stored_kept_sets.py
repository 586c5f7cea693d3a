"""The sets that the sampler kept stay with their tokens, wherever an experience goes."""

import json
from dataclasses import replace

import pytest
import tiny

from ding_llm import middleware as mw
from ding_llm.data import Experience
from ding_llm.data.episodes import joined
from ding_llm.data.records import from_bytes, from_record, to_bytes, to_record, to_text
from ding_llm.data.stored_images import NamedImages
from ding_llm.distributed.channels.experiences import Experiences
from ding_llm.framework import OnlineRLContext, task
from ding_llm.storage import loop_format


def sampled():
    return Experience([1, 7, 8, 9], [0, 1, 1, 1], kept_counts=[0, 3, 0, 2], kept_ids=[5, 7, 70000, 9, 2], reward=1.0)


def through_checkpoint(row, folder):
    loop_format.Encoded(row).write(folder)
    return loop_format.read(folder)


WAYS = {
    "copy": lambda row, _: row.copy(),
    "state": lambda row, _: Experience.from_state_dict(row.state_dict()),
    "blob": lambda row, _: from_bytes(to_bytes([row, row]))[1],
    "record": lambda row, _: from_record(json.loads(to_text(to_record(row), NamedImages())), "here", None),
    "checkpoint": through_checkpoint,
    "channel": lambda row, _: Experiences.from_bytes(Experiences({"a": [row]}, [], {}).to_bytes()).data["a"][0],
}


@pytest.mark.parametrize("way", WAYS)
def test_kept_sets_are_carried_and_not_shared(way, tmp_path):
    row = sampled()
    carried = WAYS[way](row, tmp_path)
    row.kept_ids[0] = row.kept_counts[1] = 0
    assert carried.kept_counts.tolist() == [0, 3, 0, 2]
    assert carried.kept_ids.tolist() == [5, 7, 70000, 9, 2]
    assert WAYS[way](Experience([1, 7], [0, 1]), tmp_path).kept_ids is None


def test_joined_rows_have_the_sets_of_all():
    assert joined([sampled(), sampled()]).kept_ids.tolist() == [5, 7, 70000, 9, 2] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kept_ids": None}, "both or neither"),
        ({"kept_ids": [7, 9]}, "adds up to 5"),
        ({"kept_counts": [3, 2]}, "one value for each of 4"),
        ({"tokens": [1, 6, 8, 9]}, "among its `kept_ids`"),
    ],
)
def test_sets_that_do_not_fit_the_tokens_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(sampled(), **change)


def test_a_run_folder_is_trained_from_with_its_kept_sets_and_forced_tokens(model_dir):
    forced = replace(sampled(), completion="012", info={"forced_tokens": 1}, action_mask=[0, 1, 0, 1])
    cfg = mw.ding_init(tiny.config(model_dir()))
    with task.start(ctx=OnlineRLContext()):
        task.use(lambda ctx: setattr(ctx, "rollouts", [forced]))
        task.use(mw.jsonl_logger())
        task.run(max_step=1)
    ctx = OnlineRLContext()
    mw.rollout_replayer(cfg, "run")(ctx)
    assert ctx.trajectories[0].kept_ids.tolist() == [5, 7, 70000, 9, 2]
