"""A batch carries each row's images to every pass of the learner."""

import numpy as np
import PIL.Image
import pytest
import tiny
import torch

from ding_llm.data import collate
from ding_llm.data.batch import concatenate, images_of
from ding_llm.data.images import Image, ImageSpan
from ding_llm.model.image_marks import image_of, marked
from ding_llm.model.language_model import LanguageModel
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request
from ding_llm.rollout.jobs import Job


def with_images():
    rows = tiny.experiences()
    for number, row in enumerate(rows):
        row.reward, row.advantages = float(number % 3), None
        row.images = [ImageSpan(Image.of(bytes([number])), 0, 1)] if number % 4 else []
    return rows


def test_rows_keep_their_images_when_a_batch_is_moved_cut_or_joined():
    rows, plain = with_images(), collate(tiny.experiences())
    expected = [tuple(row.images) for row in rows]
    batch = collate(rows).to("cpu")
    assert all(isinstance(field, torch.Tensor) for field in plain.values())
    assert images_of(batch) == expected
    assert images_of(batch[torch.tensor([2, 1])]) == [expected[2], expected[1]]
    assert images_of(batch[1:3]) == expected[1:3]
    assert images_of(concatenate(plain, batch)) == [()] * len(rows) + expected


def test_the_policy_the_reference_and_the_critic_all_get_each_rows_own_images(make_cfg, monkeypatch):
    rows = with_images()
    expected = {tuple(row.tokens): row.images for row in rows}
    hidden, models = LanguageModel.hidden, set()

    def checked(model, given):
        if any(row.images for row in given):
            models.add(id(model))
        assert all(row.images == expected.get(tuple(row.tokens), row.images) for row in given)
        return hidden(model, [row._replace(images=()) for row in given])

    monkeypatch.setattr(LanguageModel, "hidden", checked)
    policy = LLMPolicy(make_cfg("algorithm.name=ppo", "algorithm.kl_coef=0.1", "train.minibatches=2"))
    assert len(policy.forward(collate(rows))) == 2 and len(models) == 3


def test_a_mark_finds_an_image_that_outlives_an_equal_one(tmp_path):
    path = tmp_path / "picture.png"
    PIL.Image.new("RGB", (3, 5), "teal").save(path)
    kept, tokens = Image.at(path), np.array([7, 7, 7])
    mark = marked(tokens, [ImageSpan(kept, 0, 3)])[0]
    assert marked(tokens, [ImageSpan(Image.at(path), 0, 3)])[0] == mark
    image, placeholders = image_of(mark)
    assert image is kept and placeholders == 3


def test_a_jobs_prompt_has_marks_and_is_checked_without_them():
    image = Image.of(b"picture")
    job = Job.of(Request([3, 7, 7, 4], 2, images=[ImageSpan(image, 1, 3)]), 0, None, 8)
    assert np.sign(job.prompt).tolist() == [1, -1, -1, 1] and image_of(job.prompt[1]) == (image, 2)
    with pytest.raises(ValueError, match="beyond the model's 7"):
        Job.of(job.request, 0, None, 7)
