"""Each part is broken on purpose. The run says so, turns it off, and gives the same result."""

import pytest
import tiny
import torch
from gpu_path import ANY_DEVICE, DEVICE, reference_policy, triton_policy
from recorded_graphs import Record, record_graphs
from torch.nn.functional import relu, silu
from triton.runtime.errors import OutOfResources

from ding_llm.doctor import diagnose
from ding_llm.model.gpu import compiled, paged_attention, row_head, tree_attention
from ding_llm.rollout.graph import decoder

pytestmark = ANY_DEVICE
SETTINGS = "rollout.prompts_per_step=1", "rollout.max_new_tokens=3", "train.lr=1e-2"


@pytest.fixture
def path(model_dir):
    return model_dir(num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)


def raising(*args, **kwargs):
    raise RuntimeError("no kernel image is available")


def scale_result(monkeypatch, owner, name):
    """The function still runs, and its result, or the first of them, is a tenth too large."""
    function = getattr(owner, name)

    def wrong(*args):
        result = function(*args)
        return (1.1 * result[0], *result[1:]) if isinstance(result, tuple) else 1.1 * result

    monkeypatch.setattr(owner, name, wrong)


def compile_with(monkeypatch, backend):
    torch._dynamo.reset()
    monkeypatch.setattr(compiled, "BACKEND", backend)


def miscompile(monkeypatch, old, new):
    def backend(graph, inputs):
        for node in graph.graph.nodes:
            node.target = new if node.target == old else node.target
        graph.recompile()
        return graph.forward

    compile_with(monkeypatch, backend)


def stale_graphs(monkeypatch):
    """A replay that writes no result."""
    record_graphs(monkeypatch)
    monkeypatch.setattr(Record, "replay", lambda record: None)


def biased_sampler(monkeypatch):
    """Right log-probs, of the wrong tokens."""
    sample = decoder.sample
    monkeypatch.setattr(
        decoder, "sample", lambda logits, heat, uniforms, greedy: sample(logits, heat, uniforms / 2, True)
    )


FAULTS = {
    "tree raises": ("tree attention", lambda patch: patch.setattr(tree_attention.TreePlan, "launch", raising)),
    "tree gradient": ("tree attention", lambda patch: scale_result(patch, tree_attention._TreeAttention, "backward")),
    "head raises": ("row head", lambda patch: patch.setattr(row_head, "_add_product", raising)),
    "head gradient": ("row head", lambda patch: scale_result(patch, row_head, "_product_gradient")),
    "paged raises": ("paged attention", lambda patch: patch.setattr(paged_attention, "count_splits", raising)),
    "paged values": ("paged attention", lambda patch: scale_result(patch, decoder, "paged_attention")),
    "sampler": ("paged attention", biased_sampler),
    "graphs": ("CUDA graphs", stale_graphs),
    "compiler raises": ("compilation", lambda patch: compile_with(patch, raising)),
    "compiled layers": ("compilation", lambda patch: miscompile(patch, silu, relu)),
    "compiled sampler": ("compiled decoding", lambda patch: miscompile(patch, "log", "log2")),
}


def two_steps(policy):
    history = tiny.run_loop(policy.cfg, policy, lambda completions: list(range(len(completions))), steps=2)
    return [(step["grad_norm"], step["entropy"]) for step in history], max(step["logprob_gap"] for step in history)


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * ("compile" in name)) for name in FAULTS]
)
def test_a_broken_part_is_turned_off(fault, path, monkeypatch, caplog):
    part, install = FAULTS[fault]
    expected, _ = two_steps(reference_policy(path, *SETTINGS))
    install(monkeypatch)
    policy = triton_policy(path, *SETTINGS, f"model.compile={'compile' in fault}")
    actual, gap = two_steps(policy)
    assert [name for name, state in policy.gpu_parts.items() if state != "on"] == [part]
    reason = "no kernel image" if "raises" in fault else "the reference"
    assert reason in policy.gpu_parts[part] and f"Turned off {part}: " in caplog.text
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert gap < 1e-4


@pytest.mark.slow
def test_kernels_that_do_not_fit_only_the_widest_heads_are_turned_off(model_dir, monkeypatch):
    stages, path = tree_attention.pipeline_stages, model_dir("gemma4_text")

    def small_gpu(head_size, dtype):
        if head_size == tiny.EXTRAS["gemma4_text"]["global_head_dim"]:
            raise OutOfResources(1 << 17, 1 << 16, "shared memory")
        return stages(head_size, dtype)

    monkeypatch.setattr(tree_attention, "pipeline_stages", small_gpu)
    policy = triton_policy(path, *SETTINGS)
    (actual, gap), (expected, _) = two_steps(policy), two_steps(reference_policy(path, *SETTINGS))
    assert "shared memory" in policy.gpu_parts["tree attention"] and policy.models.policy.shares_prefixes
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)
    assert gap < 1e-4


@pytest.mark.slow
def test_doctor_shows_which_parts_are_on(path, monkeypatch):
    monkeypatch.setattr(paged_attention, "count_splits", raising)
    settings = f"model.device={DEVICE.type}", "model.kernels=triton", "model.compile=false"
    data = f"data.path={tiny.write_jsonl('rows.jsonl', tiny.rows())}"
    cfg = tiny.config(path, *settings, data)
    cfg.reward = f"{tiny.__file__}:share_of_a"
    (finding,) = [finding for finding in diagnose(cfg).findings if "paged attention" in finding.text]
    assert (finding.name, finding.status) == ("GPU path", "warn")
    assert finding.text.startswith("On: tree attention, row head. Off: paged attention, as it raised RuntimeError")
