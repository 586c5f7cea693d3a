"""How an update reaches a real vLLM, and that one which does not is caught."""

# ruff: noqa: F811

import weakref

import pytest
import tiny
import torch
from forked_vllm import forked_vllm  # noqa: F401
from test_engine import PROMPT, assert_sampled_by, drain, load
from test_vllm import LORA_TOLERANCE, gap, make_policy, model_dir, sample  # noqa: F401

from ding_llm import InputError
from ding_llm.data import collate
from ding_llm.model.weight_stream import LazyWeights, shapes_of
from ding_llm.rollout import Request, generate
from ding_llm.rollout.engine import WeightsLost
from ding_llm.rollout.vllm import adapter
from ding_llm.rollout.vllm.checkpoint import Checkpoint
from ding_llm.rollout.vllm.process import VllmProcess

pytestmark = pytest.mark.vllm


def streamed(model, once):
    """The model's weights as they come from other processes, and the names that have been fetched."""
    weights, fetched, alive = dict(model.named_parameters()), [], weakref.WeakSet()

    def fetch(names, dtype):
        assert len({name.rpartition("layers.")[2].split(".")[0] for name in [*names, *(t.key for t in alive)]}) == 1
        fetched.extend(names)
        copies = [weights[name].detach().to(dtype, copy=True) for name in names]
        for name, copy in zip(names, copies, strict=True):
            copy.key = name
            alive.add(copy)
        return copies

    return LazyWeights(shapes_of(weights), fetch, once), fetched


def skip_calls(monkeypatch, is_skipped):
    call = VllmProcess.call
    monkeypatch.setattr(VllmProcess, "call", lambda process, *args: None if is_skipped(args) else call(process, *args))


def train_a_little(policy):
    policy.cfg.train.lr = 1e-6
    policy.forward(collate(tiny.experiences()))


def test_lazy_weights_are_read_once_by_layer_and_those_of_a_stream_at_once(make_policy, model_dir):
    engine, first, second = make_policy(model_dir()).engine, load(model_dir(seed=1)), load(model_dir(seed=2))
    weights, fetched = streamed(first, once=False)
    engine.update_weights(1, weights)
    engine.sleep()
    assert not fetched
    assert_sampled_by(first, PROMPT, generate(engine, [Request(PROMPT, 5)])[0])
    assert sorted(fetched) == sorted(weights)

    engine.submit(Request(PROMPT, 30))
    engine.step()
    weights, fetched = streamed(second, once=True)
    engine.update_weights(2, weights)
    assert sorted(fetched) == sorted(weights)
    engine.update_weights(2)
    engine.sleep()
    assert_sampled_by(second, PROMPT, drain(engine)[0], version=2)

    engine.submit(Request(PROMPT, 30))
    engine._process.close()
    for _ in range(2):
        with pytest.raises(WeightsLost, match="version 2"):
            engine.step()
    assert len(fetched) == len(weights)
    restarted = engine._process
    engine.update_weights(3, streamed(first, once=True)[0])
    assert_sampled_by(first, PROMPT, drain(engine)[0], version=3)
    assert engine._process is restarted


def test_a_stream_that_breaks_off_is_never_sampled_from(make_policy, model_dir):
    engine = make_policy(model_dir()).engine
    weights, fetched = streamed(load(model_dir(seed=1)), once=True)

    def fetch(names, dtype):
        if len(fetched) > 5:
            raise ConnectionError
        return weights.fetch(names, dtype)

    with pytest.raises(ConnectionError):
        engine.update_weights(1, LazyWeights(weights.shapes, fetch, once=True))
    with pytest.raises(WeightsLost):
        generate(engine, [Request(PROMPT, 5)])


def test_wrong_names_of_a_whole_model_are_caught_also_after_a_restart(make_policy, model_dir, monkeypatch):
    policy, as_stored = make_policy(model_dir()), Checkpoint.as_stored
    train_a_little(policy)
    for right, wrong, words in [
        ("1.mlp.down_proj.weight", "1.mlp.down_proj.bias", r"does not reach 1 .* model\.layers\.1\.mlp\.down_proj"),
        ("model.layers", "model.language_model.layers", "refuses the learner's weights.*language_model"),
    ]:  # vLLM passes over an unknown bias in silence.

        def misnamed(checkpoint, layer, right=right, wrong=wrong):
            return {name.replace(right, wrong): weight for name, weight in as_stored(checkpoint, layer).items()}

        monkeypatch.setattr(Checkpoint, "as_stored", misnamed)
        with pytest.raises(InputError, match=words):
            sample(policy)


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU kernel keeps a copy of the head")
def test_a_stale_tied_head_is_caught(make_policy, model_dir, monkeypatch):
    policy = make_policy(model_dir(tie_word_embeddings=True))
    train_a_little(policy)
    skip_calls(monkeypatch, lambda args: "tidy_after_update" in args)
    with pytest.raises(InputError, match=r"does not reach 1 .* lm_head"):
        sample(policy)


def test_wrong_names_of_an_adapter_are_caught_before_the_first_step(make_policy, model_dir, monkeypatch):
    saved_name = adapter._saved_name
    monkeypatch.setattr(adapter, "_saved_name", lambda name: saved_name(name.replace("layers.1", "text.layers.1")))
    with pytest.raises(InputError, match=r"without 14 of the adapter's 28 matrices, such as .*text\.layers\.1"):
        sample(make_policy(model_dir(), "lora.rank=4"))


def test_an_adapter_that_vllm_does_not_load_is_caught(make_policy, model_dir, monkeypatch):
    policy = make_policy(model_dir(), "lora.rank=4")
    sample(policy)
    train_a_little(policy)
    skip_calls(monkeypatch, lambda args: args[0] == "load_adapter")
    with pytest.raises(InputError, match="kept its adapter"):
        sample(policy)


@pytest.mark.parametrize("lora", [[], ["lora.rank=4"]])
def test_an_edit_reaches_vllm_or_is_refused(lora, make_policy, model_dir):
    policy = make_policy(model_dir(), *lora)
    rows, layer = sample(policy), policy.model.model.layers[0].mlp.down_proj
    for _ in range(2):
        (layer.lora_B.default if lora else layer).weight.data.normal_(std=0.3)
        assert gap(rows, policy.model) > 0.1
        rows = sample(policy)
        assert gap(rows, policy.model) < LORA_TOLERANCE
    policy.model.lm_head.weight.requires_grad_(False).data.mul_(2)
    with pytest.raises(InputError, match=r"lm_head\.weight does not train, and has been changed"):
        sample(policy)
