"""vLLM sees the images that the learner sees, or refuses them."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import tiny
import tiny_vision
import torch
from forked_vllm import forked_vllm  # noqa: F401
from test_vllm import assert_follows_training, make_policy  # noqa: F401

from ding_llm import InputError
from ding_llm.data import Experience, Problem, collate
from ding_llm.model.source import model_source
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.microbatch import Splitter
from ding_llm.rollout import Request, engines, generate
from ding_llm.rollout.vllm import images
from ding_llm.rollout.vllm.engine import VllmEngine
from ding_llm.rollout.vllm.process import VllmProcess

FIRST, SECOND, LARGE = tiny_vision.image(0), tiny_vision.image(1), tiny_vision.image(2, (32, 32))
GPU = torch.device("cuda")
needs_torchvision = pytest.mark.skipif(find_spec("torchvision") is None, reason="vLLM needs it for these models")
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}


@pytest.fixture
def calls(monkeypatch):
    """For each method of vLLM's process, the first argument of each call."""
    made, call = {}, VllmProcess.call

    def recording(process, method, *args):
        made.setdefault(method, []).extend(args[:1])
        return call(process, method, *args)

    monkeypatch.setattr(VllmProcess, "call", recording)
    return made


def problem(*shown):
    """Its text is so long that whole blocks before and after the images are cached."""
    text = {"type": "text", "text": "abc 12+34=?\n" * 4}
    return Problem([{"role": "user", "content": [text, *({"type": "image", "image": image} for image in shown), text]}])


def sample(policy):
    """The first two prompts have the same ids, and the second finds the first in the prefix cache."""
    return policy.rollout([problem(FIRST)]) + policy.rollout([problem(SECOND), problem(LARGE, FIRST, FIRST)])


def gap(rows, learner):
    """The largest difference between the sampler's log-probs and the learner's."""
    batch = dict(collate(rows).items())
    logprobs = Splitter(batch).logprobs(learner.models.policy).cpu()
    pairs = zip(rows, logprobs, batch["action_mask"].bool(), strict=True)
    return max(abs(row.logprobs[row.action_mask] - own[mask].numpy()).max() for row, own, mask in pairs)


def train(learner, rows):
    for number, row in enumerate(rows):
        row.reward, row.advantages = 0.0, row.action_mask * (number % 2 - 0.5)
    learner.forward(collate(rows))


def assert_sees_images(policy, calls, tolerance=1e-4, least_change=0.01):
    """At the start, after an update of the text model, and after one of the tower alone."""
    rows = sample(policy)
    assert gap(rows, policy) < tolerance
    train(policy, rows)
    assert gap(rows, policy) > least_change
    rows = sample(policy)
    assert gap(rows, policy) < tolerance

    learner = LLMPolicy(policy.cfg.replace({"model.train_vision": True}))
    train(learner, rows)
    learner.models.load_trained_weights(policy.sampler_weights())
    assert gap(rows, learner) > least_change
    policy.engine.update_weights(policy.version, learner.sampler_weights())
    assert gap(sample(policy), learner) < tolerance

    # A placeholder that the model has sampled comes back in a prompt, as text.
    for row in rows[::4]:
        prompt = [*row.tokens[: row.action_mask.argmax()], 8, 9, tiny_vision.IMAGE]
        (reply,) = generate(policy.engine, [Request(prompt, 4, images=row.images)])
        mask = [False] * len(prompt) + [True] * 4
        logprobs = [0.0] * len(prompt) + reply.logprobs
        assert (
            gap([Experience(prompt + reply.tokens, mask, logprobs, temperature=1, images=row.images)], learner)
            < tolerance
        )
    assert calls["add_image"] == [FIRST.digest, SECOND.digest, LARGE.digest]


@pytest.mark.vllm
def test_a_wrapper_follows_training_without_its_tower_until_an_image_comes(make_policy, calls):  # noqa: F811
    path = tiny_vision.save_model("model", "idefics3", head_dim=32)
    policy = make_policy(path)
    assert_follows_training(policy)
    assert [arguments["language_model_only"] for arguments in calls["start"]] == [True]
    assert_sees_images(policy, calls)
    assert len(calls["start"]) == 2


@pytest.mark.vllm
@pytest.mark.extended
@needs_torchvision
@pytest.mark.parametrize("architecture", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_qwen_has_its_positions_and_the_configured_pixels(architecture, make_policy, calls):  # noqa: F811
    rope = ROPE | {"mrope_interleaved": True} if architecture.startswith("qwen3") else ROPE
    sizes = {"head_dim": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    path = tiny_vision.save_model("model", architecture, rope_parameters=rope, **sizes)
    pixels = "data.image_processor_kwargs={size: {shortest_edge: 1100, longest_edge: 2400}}"
    assert_sees_images(make_policy(path, pixels), calls)
    assert len(calls["start"]) == 1


@pytest.mark.vllm
@pytest.mark.extended
@needs_torchvision
@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_5_moe"])
def test_a_hybrid_sees_images_within_the_rounding_of_bf16(architecture, make_policy, calls):  # noqa: F811
    rope = ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True, "partial_rotary_factor": 0.5}
    sizes = {"head_dim": 32, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    if "moe" in architecture:  # Every expert is chosen, or rounding would change the choice.
        sizes |= {"num_experts_per_tok": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    path = tiny_vision.save_model("model", architecture, rope_parameters=rope, **sizes)
    on_any_device = "vllm.args={enable_prefix_caching: false, dtype: bfloat16}"
    assert_sees_images(make_policy(path, "data.image_key=image", on_any_device), calls, 0.04, least_change=0.1)


def test_the_least_recently_used_images_are_dropped_but_never_those_of_the_call(monkeypatch):
    cfg, made = tiny.config(tiny_vision.save_model("model")), []
    process = SimpleNamespace(call=lambda method, digest, *inputs: made.append((method, digest)))
    sender = images.ImageSender(cfg, model_source(cfg), process)
    sender.send([FIRST, SECOND, FIRST])
    monkeypatch.setattr(images, "_HELD_BYTES", 1)
    sender.send([LARGE, FIRST])
    sender.send([SECOND])
    changes = [("add", FIRST), ("add", SECOND), ("add", LARGE), ("drop", SECOND), ("add", SECOND)]
    changes += [("drop", LARGE), ("drop", FIRST)]
    assert made == [(f"{change}_image", image.digest) for change, image in changes]


@pytest.mark.parametrize(
    ("architecture", "settings", "words"),
    [
        ("gemma4", "data.image_key=photo", "no images for a gemma4 model"),
        ("gemma3", "data.image_key=photo", "images see each other"),
        ("qwen3_vl", "model.train_vision=true", "other positions"),
        ("idefics3", "data.image_processor_kwargs={max_image_size: {longest_edge: 8}}", "own size, 16 pixels"),
    ],
)
def test_images_that_vllm_cannot_take_are_refused_at_the_start(architecture, settings, words):
    cfg = tiny.config(tiny_vision.save_model("model", architecture), settings, "rollout.engine=vllm")
    with pytest.raises(InputError, match=words):
        engines.engine_name(cfg, model_source(cfg), GPU)


def test_unforeseen_images_that_vllm_cannot_take_are_refused_at_the_first(monkeypatch):
    cfg = tiny.config(tiny_vision.save_model("model", "gemma4"), "rollout.engine=vllm")
    assert engines.engine_name(cfg, model_source(cfg), GPU) == "vllm"
    monkeypatch.setattr(VllmProcess, "call", lambda *args: 512)  # The context, as `start` gives it.
    policy = LLMPolicy(cfg)
    policy.engine = VllmEngine(cfg, policy.models.source, lambda: None)
    with pytest.raises(InputError, match=r"no images for a gemma4 model.*rollout\.engine=torch"):
        policy.rollout([problem(FIRST)])
    policy.close()


@pytest.mark.parametrize(("architecture", "name"), [("qwen2_vl", "vllm"), ("mistral3", "vllm"), ("gemma3", "torch")])
def test_auto_takes_vllm_for_collectors_unless_it_could_refuse_an_image(architecture, name, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", lambda name: True)
    cfg = tiny.config(tiny_vision.save_model("model", architecture), "distributed.collectors=1", "model.kernels=torch")
    assert engines.engine_name(cfg, model_source(cfg), GPU) == name
