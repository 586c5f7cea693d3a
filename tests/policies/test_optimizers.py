"""The built-in optimizers, plug-ins, a script's own, and the warm-up."""

from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm.config import load_config
from ding_llm.config.applicability import RunFacts
from ding_llm.config.checks import training_findings
from ding_llm.data import collate
from ding_llm.policies import LLMPolicy
from ding_llm.policies.learner.footprints import footprints
from ding_llm.policies.learner.muon import Muon
from ding_llm.policies.learner.optimizer import schedule_factor
from ding_llm.storage import load_state, save_state

# It keeps state in its groups and beside them, as Prodigy and others do.
PLUGIN = """
import torch

class Slowing(torch.optim.Optimizer):
    def __init__(self, params, lr, power=1.0):
        super().__init__(params, {"lr": lr, "power": power, "count": 0})
        self.total = 0.0

    @torch.no_grad()
    def step(self):
        self.total += 1
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                total = self.state[weight].setdefault("total", torch.zeros_like(weight)).add_(weight.grad)
                weight -= group["lr"] * total / (group["count"] * self.total) ** group["power"]

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.total = state["total"]
"""
OPTIMIZERS = {
    "adamw_8bit": "{min_8bit_size: 64}",
    "muon": "{momentum: 0.9}",
    "sgd": "{momentum: 0.9}",
    "plugin.py:Slowing": "{power: 0.5}",
}


def batch(seed=0, scored=False):
    rows = tiny.experiences(seed=seed)
    if scored:
        for number, row in enumerate(rows):
            row.reward, row.advantages = float(number % 3), None
    return collate(rows)


def weights(module):
    return {name: weight.detach().clone() for name, weight in module.named_parameters()}


def tensors(tree):
    if isinstance(tree, dict | list):
        return [leaf for branch in (tree.values() if isinstance(tree, dict) else tree) for leaf in tensors(branch)]
    return [tree] if isinstance(tree, torch.Tensor) else []


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("with_lora_and_critic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_optimizer_resumes_bit_for_bit(make_cfg, name, with_lora_and_critic):
    Path("plugin.py").write_text(PLUGIN)
    settings = [f"train.optimizer={name}", f"train.optimizer_args={OPTIMIZERS[name]}", "train.lr=1e-2"]
    settings += ["train.steps=4", "train.schedule=cosine", "train.warmup_ratio=0.5", "train.max_grad_norm=0.1"]
    if with_lora_and_critic:
        settings += ["lora.rank=2", "algorithm.name=ppo", "critic.lr=1e-2"]
    whole, resumed = LLMPolicy(make_cfg(*settings)), LLMPolicy(make_cfg(*settings))
    for step in range(2):
        whole.forward(batch(step, with_lora_and_critic))
    save_state(whole.state_dict(), "saved")
    saved = load_state("saved")
    resumed.load_state_dict(saved)
    for step in range(2, 4):
        assert resumed.forward(batch(step, with_lora_and_critic)) == whole.forward(batch(step, with_lora_and_critic))
    ends = [tensors(policy.state_dict()) for policy in (whole, resumed)]
    assert all(torch.equal(first, second) for first, second in zip(*ends, strict=True))
    assert not all(map(torch.equal, tensors(saved["model"]), tensors(whole.state_dict()["model"])))
    assert all(map(torch.equal, tensors(saved), tensors(load_state("saved"))))
    assert (name == "adamw_8bit") == any(tensor.dtype == torch.uint8 for tensor in ends[0])


def test_adamw_steps_exactly_as_torchs_does(make_cfg):
    policy = LLMPolicy(make_cfg("train.lr=3e-3", "train.weight_decay=0.1", "train.warmup_steps=3"))
    copies = weights(policy.model)
    groups = [
        {"params": [weight for weight in copies.values() if weight.ndim > 1], "weight_decay": 0.1},
        {"params": [weight for weight in copies.values() if weight.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, fused=True)
    for step in range(2):
        policy.forward(batch(step))
        for name, weight in policy.model.named_parameters():
            copies[name].grad = weight.grad
        for group in adamw.param_groups:
            group["lr"] = 3e-3 * ((step + 1) / 3)
        adamw.step()
    assert all(torch.equal(weight, copies[name]) for name, weight in policy.model.named_parameters())


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_moves_each_matrix_of_a_stack_as_torchs_moves_it_alone(shape):
    torch.manual_seed(0)
    start = torch.randn(3, *shape)
    stack, singles = start.clone(), [matrix.clone() for matrix in start]
    ours = Muon([stack], lr=0.1, weight_decay=0.1)
    torchs = torch.optim.Muon(singles, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        stack.grad = torch.randn_like(stack) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
        for single, gradient in zip(singles, stack.grad, strict=True):
            single.grad = gradient.clone()
        ours.step()
        torchs.step()
    tiny.assert_close(stack - start, torch.stack(singles) - start, 0.03)  # torch's computes in bf16.


def test_muon_takes_the_layers_matrices_and_experts_and_moves_them_about_as_far_as_adamw_would(model_dir):
    policy = LLMPolicy(tiny.config(model_dir("gpt_oss"), "train.optimizer=muon", "train.lr=1e-3"))
    before = weights(policy.model)
    policy.forward(batch())
    state = policy.state_dict()["optimizer"]
    matrices = [name for name in before if ".layers." in name and before[name].ndim > 1 and "bias" not in name]
    assert state["name"] == "Muon+AdamW" and any(before[name].ndim == 3 for name in matrices)
    assert state["shapes"][0] == [list(before[name].shape) for name in matrices]
    assert len(state["other_moments"][0]) == len(before) - len(matrices)
    for name in matrices:
        moved = (policy.model.get_parameter(name) - before[name]).square().mean().sqrt().item()
        assert 0.05e-3 < moved < 0.3e-3, name


def by_depth(model, lr):
    head = list(model.lm_head.parameters())
    return torch.optim.SGD([{"params": model.model.parameters()}, {"params": head, "lr": lr / 10}], lr=lr)


@pytest.mark.parametrize("form", ["instance", "list", "factory"])
def test_groups_keep_their_own_rates_under_the_schedule_and_the_clipping(model_dir, form):
    model = AutoModelForCausalLM.from_pretrained(model_dir())
    optimizer = {
        "instance": by_depth(model, 0.5),
        "list": [torch.optim.SGD(model.model.parameters(), 0.5), torch.optim.SGD(model.lm_head.parameters(), 0.05)],
        "factory": by_depth,
    }[form]
    settings = ["train.steps=8", "train.warmup_ratio=0.5", "train.max_grad_norm=0.1"]
    cfg = tiny.config(model_dir(), *settings, *(["train.lr=0.5"] if form == "factory" else []))
    policy = LLMPolicy(cfg, model=model, optimizer=optimizer)
    for step in range(2):
        before = weights(model)
        metrics = policy.forward(batch(step))
        assert metrics["lr"] == pytest.approx(0.5 * (step + 1) / 4) and metrics["grad_norm"] > 0.1
        assert torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]) == pytest.approx(0.1, 1e-4)
        for name, weight in model.named_parameters():
            rate = metrics["lr"] / (10 if "lm_head" in name else 1)
            torch.testing.assert_close(weight, before[name] - rate * weight.grad, rtol=0, atol=2e-7)


def test_a_gradient_that_is_not_finite_changes_neither_half_of_muon(make_cfg):
    policy = LLMPolicy(make_cfg("train.optimizer=muon"), loss=lambda logprob: (logprob.sum() * torch.inf, {}))
    before = weights(policy.model)
    assert policy.forward(batch())["nonfinite_steps"] == 1
    assert all(map(torch.equal, before.values(), policy.model.parameters()))
    assert not tensors(policy.state_dict()["optimizer"])


def test_an_optimizer_that_does_not_hold_just_the_trained_weights_is_refused(make_cfg, model_dir):
    model, other = (AutoModelForCausalLM.from_pretrained(model_dir()) for _ in range(2))
    cases = {
        "Pass model= too": {"optimizer": torch.optim.SGD(model.parameters())},
        "not the model's": {"model": model, "optimizer": torch.optim.SGD(other.parameters())},
        "lacks 20 weights": {"model": model, "optimizer": torch.optim.SGD(model.lm_head.parameters())},
        "twice": {"optimizer": lambda params: [torch.optim.SGD(params), torch.optim.SGD(params)]},
        "not a str": {"optimizer": lambda params: "adam"},
    }
    for message, parts in cases.items():
        with pytest.raises(InputError, match=message):
            LLMPolicy(make_cfg(), **parts).forward(batch())


def test_a_checkpoint_of_another_optimizer_is_refused_unless_the_config_has_changed_it(make_cfg, caplog):
    given = LLMPolicy(make_cfg("train.lr=0.5"), optimizer=partial(torch.optim.RMSprop, lr=1e-3))
    assert given.forward(batch())["lr"] == pytest.approx(1e-3) and "train.lr has no effect" in caplog.text
    with pytest.raises(InputError, match="differ in the optimizer"):
        LLMPolicy(make_cfg()).load_state_dict(given.state_dict())
    adamw, muon = LLMPolicy(make_cfg()), LLMPolicy(make_cfg("train.optimizer=muon"))
    adamw.forward(batch())
    muon.load_state_dict(adamw.state_dict())
    assert "begins without its state" in caplog.text and not tensors(muon.state_dict()["optimizer"])
    assert all(map(torch.equal, adamw.model.parameters(), muon.model.parameters()))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.optimizer=moun", "Did you mean 'muon'"),
        ("train.optimizer=sgd train.optimizer_args.momentun=1", "does not fit sgd.*momentun"),
        ("train.optimizer_args.weight_decay=1", "set train.weight_decay"),
        ("train.optimizer=torch.optim.Adam train.optimizer_args.lr=1", "Set train.lr"),
        ("train.optimizer=muon distributed.learners=2", "adamw or sgd"),
        ("train.warmup_ratio=0.1", "Set train.steps"),
        ("train.warmup_ratio=0.1 train.warmup_steps=2 train.steps=9", "Unset one"),
    ],
)
def test_bad_settings_are_refused_without_a_model(settings, message):
    with pytest.raises(InputError, match=message):
        LLMPolicy(load_config(None, settings.split()))


def test_keys_that_an_optimizer_ignores_are_reported():
    def findings(*settings):
        facts = RunFacts("examples")
        return [(found.blocks, found.text) for found in training_findings(load_config(None, settings), facts)]

    assert not findings("train.optimizer=muon", "train.betas=[0.9,0.95]", "train.weight_decay=0.1")
    [(blocks, text)] = findings("train.optimizer=sgd", "train.betas=[0.9,0.95]", "train.weight_decay=0.1")
    assert not blocks and "train.betas have" in text
    [(blocks, text)] = findings("train.optimizer=mine.py:make", "train.weight_decay=0.1")
    assert blocks and "train.optimizer_args" in text


@pytest.mark.parametrize(("ratio", "steps"), [(0.07, 7), (0.001, 1), (0.255, 26), (1, 100)])
def test_a_share_of_the_run_warms_up_as_so_many_steps_do(ratio, steps):
    by_ratio, by_steps = (
        load_config({"train": {"steps": 100, "schedule": "linear", **warmup}}).train
        for warmup in ({"warmup_ratio": ratio}, {"warmup_steps": steps})
    )
    assert all(schedule_factor(by_ratio, step) == schedule_factor(by_steps, step) for step in range(100))


@pytest.mark.parametrize("name", ["adamw", "adamw_8bit", "muon", "sgd"])
def test_the_memory_estimate_is_what_the_optimizer_holds(model_dir, name):
    path = model_dir(hidden_size=128, intermediate_size=128, head_dim=32)
    policy = LLMPolicy(tiny.config(path, f"train.optimizer={name}"))
    policy.forward(batch())
    state = {tensor.data_ptr(): tensor.nbytes for tensor in tensors(policy.state_dict()["optimizer"])}
    held = sum(state.values()) + sum(weight.grad.nbytes for weight in policy.model.parameters())
    estimate = footprints(policy.cfg, policy.models.source, (), "float32", torch.float32, False)["policy"]
    assert estimate.gradients() + estimate.optimizer_state() == pytest.approx(held, rel=0.01)
