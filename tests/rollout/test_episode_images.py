"""Images in prompts and observations reach the sampler and the rows."""

import gymnasium
import numpy as np
import PIL.Image
import pytest
import tiny
import tiny_vision
import torch
from playing import play

from ding_llm import InputError, recipes
from ding_llm.data import Problem
from ding_llm.data.chat.messages import images_in, text_of
from ding_llm.envs import InWords
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.episodes.tool_loop import _as_result


@pytest.fixture
def policy(tmp_path):
    path = tiny_vision.save_model(tmp_path / "model", "qwen2_5_vl")
    return LLMPolicy(tiny.config(path, "rollout.samples_per_prompt=2", "rollout.max_new_tokens=3", "rollout.top_k=4"))


def shown(seed):
    return [{"role": "user", "content": [{"type": "image", "image": tiny_vision.image(seed)}]}]


def images_of(row):
    return [span.image.open() for span in row.images]


class Frames(gymnasium.Env):
    """Draws each frame into the same image."""

    def reset(self, *, seed=None, options=None):
        self.frame, self.turn = tiny_vision.pil_image(0), 0
        return self.frame, {}

    def step(self, action):
        self.turn += 1
        self.frame.paste(tiny_vision.pil_image(self.turn))
        return ["b", self.frame], 1, self.turn == 2, False, {}


def test_a_reply_is_sampled_from_its_image(policy):
    model = tiny_vision.load_model(policy.cfg.model.path)
    for seed, row in enumerate(policy.rollout([Problem(shown(0)), Problem(shown(1))], 1, 0)):
        assert images_of(row) == [tiny_vision.pil_image(seed)]
        tiny.assert_close(torch.tensor(row.logprobs[row.action_mask]), tiny_vision.own_logprobs(model, row))


def test_observations_join_the_prompt_and_name_the_state(policy):
    first, second = play(policy, [Problem("a")], env=Frames)
    assert images_of(first) == [tiny_vision.pil_image(0), tiny_vision.pil_image(1)]
    assert [message["role"] for message in first.messages] == ["user", "assistant"] * 2
    states = [[turn["state"] for turn in row.turns] for row in (first, second)]
    assert states[0] == states[1] and len(set(states[0])) == 2


def test_a_replaced_image_begins_a_new_row(policy):
    async def swap(episode):
        await episode.reply()
        episode.messages[0] = {"role": "user", "content": [episode.problem.row["other"].copy()]}
        episode.messages.append({"role": "user", "content": "a"})
        await episode.reply()

    rows = play(policy, [Problem(shown(0), row={"other": tiny_vision.image(1)})], 1, workflow=swap)
    assert [images_of(row) for row in rows] == [[tiny_vision.pil_image(0)], [tiny_vision.pil_image(1)]]


@pytest.mark.parametrize("form", ["opened", "deleted", "path", "message"])
def test_an_observations_file_may_be_written_again(form, policy, tmp_path):
    path = tmp_path / "screen.png"

    class Screenshots(Frames):
        def reset(self, *, seed=None, options=None):
            self.turn = 0
            return self.screenshot(), {}

        def step(self, action):
            self.turn += 1
            return self.screenshot(), 1, self.turn == 2, False, {}

        def screenshot(self):
            tiny_vision.pil_image(self.turn).save(path)
            if form in ("path", "message"):
                parts = [{"type": "image", "path": str(path)}]
                return parts if form == "path" else [{"role": "user", "content": parts}]
            opened = PIL.Image.open(path)
            if form == "deleted":
                path.unlink()
            return opened

    (row,) = play(policy, [Problem("a")], 1, env=Screenshots)
    assert images_of(row) == [tiny_vision.pil_image(0), tiny_vision.pil_image(1)]


def observed_in_words(value):
    class Still(gymnasium.Env):
        action_space = gymnasium.spaces.Discrete(2)

        def step(self, action):
            return value, 0, False, False, {}

    return InWords(Still()).step("1")[0]


@pytest.mark.parametrize("content_of", [observed_in_words, lambda value: _as_result(value, "look")])
def test_images_in_a_dict_and_large_arrays_of_pixels_are_shown(content_of):
    picture = tiny_vision.pil_image(0)
    for value in picture, np.asarray(picture), {"screen": picture, "lives": 3}:
        content = content_of(value)
        assert [image.open() for image in images_in([{"content": content}])] == [picture]
    assert text_of(content).endswith("{'screen': 'image 1', 'lives': 3}")
    board = np.eye(3, dtype=np.uint8)
    assert content_of(board).endswith(str(board))


def test_stored_rollouts_need_the_image_settings_of_their_run(tmp_path):
    path = tiny_vision.save_model(tmp_path / "model", "idefics3")
    tiny_vision.pil_image(0).save("a.png")
    data = tiny.write_jsonl("rows.jsonl", 2 * [{"prompt": "a", "image": "a.png", "answer": 1}])
    recipes.train(tiny.config(path, f"data.path={data}", "train.steps=1"))
    untiled = "data.image_processor_kwargs={do_image_splitting: false}"
    with pytest.raises(InputError, match="20 placeholders for an image that the model makes 4"):
        recipes.train(tiny.config(path, "data.rollouts_path=run", "out=again", untiled))


def test_a_workflows_image_beside_the_content_is_refused(policy):
    async def workflow(episode):
        await episode.reply([{"role": "user", "content": "a", "images": [tiny_vision.pil_image(0)]}])

    with pytest.raises(InputError, match="'images' beside its content"):
        play(policy, [Problem("a")], 1, workflow=workflow)


def test_a_workflow_may_give_an_image_as_a_whole_message(tmp_path):
    async def look(episode):
        episode.messages.append({"role": "user", "content": tiny_vision.pil_image(3)})
        await episode.reply()

    policy = LLMPolicy(tiny.config(tiny_vision.save_model(tmp_path / "model", "qwen3_5")))
    (row,) = play(policy, [Problem("a")], 1, workflow=look)
    assert [span.image.open().tobytes() for span in row.images] == [tiny_vision.pil_image(3).tobytes()]
