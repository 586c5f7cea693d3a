"""Each tuned operation gives the values and gradients of the plain one."""

import copy
import weakref

import numpy as np
import pytest
import tiny
import torch
from tiny import assert_close, gradient_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from ding_llm import InputError
from ding_llm.data import Problem
from ding_llm.model import fused_layers, head, norm, tree_attention
from ding_llm.model.attention import Settings
from ding_llm.model.cpu import flash_attention, linear
from ding_llm.model.cpu.tree_attention import tree_attend_in_c
from ding_llm.model.fused_layers import FusedLayers
from ding_llm.model.prefix_tree import PrefixTree
from ding_llm.model.rows import Row
from ding_llm.policies import LLMPolicy
from ding_llm.rollout import Request
from ding_llm.rollout.eager import row_blocks

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")


@pytest.fixture
def onednn(monkeypatch):
    """`onednn(True)` sends even tiny weights there, on any CPU. It returns a list that grows with each such product."""

    def use(on, few_weights=0):
        calls, real = [], linear._onednn
        monkeypatch.setattr(linear, "_amd_has", lambda feature: on)
        monkeypatch.setattr(linear, "_FEW_WEIGHTS", few_weights)
        monkeypatch.setattr(linear, "_onednn", lambda *args: calls.append(None) or real(*args))
        return calls

    return use


@needs_onednn
@pytest.mark.parametrize("width", [12, 32, 96])
@pytest.mark.parametrize("rows", [1, 5])
def test_onednn_linear_matches_torch(rows, width, onednn):
    onednn(True)
    torch.manual_seed(0)
    layer, x, results = torch.nn.Linear(20, width), torch.randn(1, rows, 20, requires_grad=True), []
    for kind in (torch.nn.Linear, linear.Linear):
        assert type(layer) is kind
        output = layer(x)
        results.append((output, torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])))
        linear.use_fastest_linear(layer)
    torch.testing.assert_close(*results)
    with torch.no_grad():
        assert layer(x).is_contiguous()
        with linear.any_layout():
            by_columns = layer(x)
    assert by_columns.mT.is_contiguous()
    torch.testing.assert_close(by_columns, results[0][0])


@needs_onednn
@pytest.mark.parametrize(("inputs", "products"), [(64, 0), (65, 3)])
def test_small_weights_stay_with_torch_for_any_number_of_rows(inputs, products, onednn):
    calls, layer = onednn(True, linear._FEW_WEIGHTS), torch.nn.Linear(inputs, 64)
    linear.use_fastest_linear(layer)
    x = torch.ones(500, inputs, requires_grad=True)
    layer(x).sum().backward()
    assert len(calls) == products
    torch.testing.assert_close(linear.weight_gradient(torch.ones(500, 64), x.detach()), layer.weight.grad)
    assert len(calls) == products + bool(products)


@pytest.mark.parametrize("amd", [False, pytest.param(True, marks=needs_onednn)])
@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "phi3", "mixtral", "gemma3_text"])
def test_either_library_trains_and_samples_as_the_plain_path_does(architecture, amd, model_dir, onednn):
    calls = onednn(amd)
    fast, plain = (LLMPolicy(tiny.config(model_dir(architecture), f"model.fast_path={on}")) for on in (True, False))
    assert_close(*(gradient_of(side, tiny.experiences())[0] for side in (fast, plain)))
    assert tiny.run_loop(fast.cfg, fast)[0]["logprob_gap"] < 1e-5 and bool(calls) == amd


@pytest.mark.parametrize("frozen", [False, True])
def test_fused_norm_matches_transformers(frozen):
    torch.manual_seed(0)
    plain = LlamaRMSNorm(24, eps=1e-2).requires_grad_(not frozen)
    torch.nn.init.normal_(plain.weight)
    norm.use_fused_norms(fused := copy.deepcopy(plain))
    x, direction, results = (torch.randn(2, 3, 5, 24) + 1).requires_grad_(), torch.randn(2, 5, 3, 24), []
    for layer in (fused, plain):
        output = layer(x.transpose(1, 2))
        results.append((output, torch.autograd.grad((output * direction).sum(), [x, *[layer.weight] * (not frozen)])))
    assert type(results[0][0].grad_fn) is not type(results[1][0].grad_fn)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_norm_that_differs_from_its_name_is_left_alone():
    changed = type("LlamaRMSNorm", (LlamaRMSNorm,), {"forward": lambda self, x: 2 * LlamaRMSNorm.forward(self, x)})(8)
    expected = changed(torch.ones(8))
    with torch.no_grad():
        norm.use_fused_norms(changed)
    assert torch.equal(changed(torch.ones(8)), expected)


@pytest.mark.parametrize("how", ["backward", "twice", "grad", "hook"])
def test_head_adds_to_a_gradient_in_place_only_where_autograd_would(how):
    torch.manual_seed(0)
    layer, hidden, targets, temperature = (
        torch.nn.Linear(6, 40),
        torch.randn(9, 6),
        torch.randint(40, (9,)),
        torch.ones(9, 1),
    )
    (expected,) = torch.autograd.grad(
        head.logprobs_of_logits(layer(hidden), targets, temperature)[0].sum(), layer.weight
    )
    layer.weight.grad = torch.ones_like(layer.weight)
    total = head.Head(layer).logprobs(hidden, targets, temperature)[0].sum()
    if how == "grad":
        torch.testing.assert_close(torch.autograd.grad(total, layer.weight)[0], expected)
    elif how == "hook":
        layer.weight.register_hook(lambda grad: 3 * grad)
    for _ in range({"grad": 0, "twice": 2}.get(how, 1)):
        total.backward(retain_graph=True)
    torch.testing.assert_close(layer.weight.grad, 1 + expected * {"backward": 1, "twice": 2, "grad": 0, "hook": 3}[how])


def test_embedding_stays_dense_for_a_users_own_backward_pass(make_cfg):
    policy = LLMPolicy(make_cfg())
    gradient_of(policy, tiny.experiences())
    weight = policy.model.get_input_embeddings().weight
    assert not weight.grad.is_sparse
    assert not torch.autograd.grad(policy.model(torch.tensor([[5, 6]])).logits.sum(), weight)[0].is_sparse


@pytest.mark.parametrize("amd", [False, pytest.param(True, marks=needs_onednn)])
def test_gated_mlp_keeps_two_wide_tensors_for_the_backward_pass(amd, make_cfg, onednn):
    onednn(amd)
    policy, made = LLMPolicy(make_cfg()), []
    mlp = policy.model.model.layers[0].mlp
    for layer in (policy.model.model.layers[0].post_attention_layernorm, mlp.gate_proj, mlp.up_proj, mlp.act_fn):
        layer.register_forward_hook(lambda layer, args, output: made.append(weakref.ref(output.untyped_storage())))
    mlp.down_proj.register_forward_pre_hook(lambda layer, args: made.append(weakref.ref(args[0].untyped_storage())))
    logprobs, _ = policy.models.policy.logprobs([Row(np.arange(5, 15), np.arange(3, 10))])
    assert logprobs.requires_grad and [reference() is not None for reference in made] == [
        False,
        True,
        False,
        True,
        False,
    ]
    del logprobs, _
    assert not any(reference() is not None for reference in made)


@pytest.mark.parametrize(
    "part", ["head", "norm", "attention", "attention in C", pytest.param("linear", marks=needs_onednn)]
)
def test_second_derivative_is_refused(part, make_cfg, onednn):
    onednn(part == "linear")
    policy, x = LLMPolicy(make_cfg()), torch.ones(4, 1, 64, requires_grad=True)
    if "attention" in part:
        attend = tree_attention.tree_attend if part == "attention" else tree_attend_in_c
        output = attend(PrefixTree([np.arange(4)]), 0, x.device)(0, x, x, x, Settings())
    elif part == "head":
        output = policy.models.policy.head.logprobs(x[:, 0, :32], torch.arange(4), torch.ones(4, 1))[0]
    else:
        output = policy.model.get_submodule("model.norm" if part == "norm" else "model.layers.0.mlp.up_proj")(
            x[..., :32]
        )
    with pytest.raises(InputError, match="create_graph"):
        torch.autograd.grad(output.sum(), x, create_graph=True)


def test_plain_path_has_second_derivatives(make_cfg):
    policy = LLMPolicy(make_cfg("model.fast_path=false"))
    weight = policy.model.model.layers[0].self_attn.q_proj.weight
    with sdpa_kernel(SDPBackend.MATH):
        total = tiny.own_logprobs(policy.model, tiny.experiences()[0]).sum()
    (gradient,) = torch.autograd.grad(total, weight, create_graph=True)
    assert torch.autograd.grad(gradient.square().sum(), weight)[0].norm() > 0


def test_attention_of_a_gpu_matches_that_of_the_cpu(make_cfg, monkeypatch):
    policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=20"))
    expected = gradient_of(policy, tiny.experiences())[0]
    monkeypatch.setattr(flash_attention, "serves", lambda query: False)
    monkeypatch.setattr(tree_attention, "_KEPT_KEYS_PER_QUERY", 0)
    assert_close(gradient_of(policy, tiny.experiences())[0], expected)


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_attention_reaches_the_fused_kernel(autocast, make_cfg, monkeypatch):
    monkeypatch.setattr(tree_attention, "_CUDA_KERNELS", [SDPBackend.EFFICIENT_ATTENTION])
    policy = LLMPolicy(make_cfg("model.device=cuda", f"model.autocast={autocast}"))
    assert policy.models.policy.shares_prefixes and tiny.run_loop(policy.cfg, policy)[0]["logprob_gap"] < 0.05


def gap_and_fused_passes(policy, monkeypatch):
    passes, forward = [], FusedLayers._forward
    assert not policy.engine.pending()
    monkeypatch.setattr(FusedLayers, "_forward", lambda *args: passes.append(1) or forward(*args))
    history = tiny.run_loop(policy.cfg, policy, lambda completions, **_: list(range(len(completions))), steps=2)
    return max(step["logprob_gap"] for step in history), len(passes)


@pytest.mark.parametrize("architecture", sorted(fused_layers._TYPES))
def test_fused_layers_follow_every_weight_and_its_updates(architecture, model_dir, monkeypatch):
    biases = {"attention_bias": True, "mlp_bias": True} if architecture == "llama" else {}
    policy = LLMPolicy(tiny.config(model_dir(architecture, **biases), "train.lr=0.03"))
    gap, passes = gap_and_fused_passes(policy, monkeypatch)
    assert gap < 1e-5 and passes


@pytest.mark.parametrize("change", ["lora", "activation", "hook", "forward", "later forward"])
def test_changed_model_samples_through_its_own_layers(change, model_dir, monkeypatch, caplog):
    path = model_dir(hidden_act="gelu") if change == "activation" else model_dir()
    policy = LLMPolicy(tiny.config(path, "train.lr=0.03", *["lora.rank=2"] * (change == "lora")))
    mlp = policy.model.model.layers[0].mlp
    if change in ("hook", "later forward"):
        policy.rollout([Problem("a")])
    if change == "hook":
        mlp.register_forward_hook(lambda layer, args, output: output + 1)
    elif "forward" in change:
        mlp.forward = lambda x: x
    gap, passes = gap_and_fused_passes(policy, monkeypatch)
    assert gap < 1e-5 and not passes
    assert ("failed their trial" in caplog.text) == (change == "forward")


def test_decoding_holds_few_copies_of_a_long_shared_prompt(model_dir):
    engine = LLMPolicy(tiny.config(model_dir(max_position_embeddings=4096))).engine
    prompt = (np.arange(3000) % 20 + 5).tolist()
    for seed in range(128):
        engine.submit(Request(prompt, 30, seed=seed))
    engine.step()
    blocks, keys = engine._decoder._blocks._pairs[0].shape[:2]
    assert blocks * keys <= 3 * (3000 + 128 * 16)


def test_rows_that_share_nothing_attend_alone():
    assert row_blocks._best_size([500] * 32, [0] * 32) == 1
    assert row_blocks._best_size([500] * 24, [0, 499, 499, 499, 499, 499] * 4) == 6
