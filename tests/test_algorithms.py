import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ding_llm.data import Experience
from ding_llm.policies import advantages, losses
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN, PolicyLossFn, PPOPolicyLossFn, aggregate_loss

REFERENCE = Path(__file__).parent / "reference"
LOSS_CASES = json.loads((REFERENCE / "losses.json").read_text())
OTHER_CASES = json.loads((REFERENCE / "advantages.json").read_text())


def cases(source, keep):
    chosen = [each for each in source if keep(each)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[each["name"] for each in chosen])


def tensors(inputs):
    made = {
        name: torch.from_numpy(np.array(value, {"expert_mask": bool, "step": int}.get(name, float)))
        if isinstance(value, list)
        else value
        for name, value in inputs.items()
    }
    if "logprob" in made:
        made["logprob"].requires_grad_()
    return made


def same(actual, expected):
    if isinstance(expected, dict):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-8)
    else:
        actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@cases(LOSS_CASES, lambda case: case["registry"] in POLICY_LOSS_FN)
@pytest.mark.parametrize("junk", [None, torch.nan])
def test_loss_matches_reference(case, junk):
    """With NaN off the mask, this is P02."""
    inputs = tensors(case["inputs"])
    if junk is not None:
        for name in inputs.keys() - {"action_mask", "expert_mask", "step"}:
            inputs[name].data[inputs["action_mask"] == 0] = junk
    assert POLICY_LOSS_FN.get(case["registry"]) is getattr(losses, case["class"])
    loss, metrics = getattr(losses, case["class"])(**case["args"])(**inputs)
    same(loss, case["loss"])
    same(metrics, case["metrics"])
    same(torch.autograd.grad(loss, inputs["logprob"])[0], case["grad"])


@cases(OTHER_CASES, lambda case: case["kind"] == "interface" and case["registry"] in POLICY_LOSS_FN)
def test_loss_interface(case):
    cls = getattr(losses, case["class"])
    assert cls.default_args() == case["outputs"]["default_args"]
    for backend, keys in case["outputs"]["select_keys"].items():
        assert cls(backend=backend, **cls.default_args()).select_keys == keys


@cases(OTHER_CASES, lambda case: case["kind"] == "kl_loss" and case["registry"] in KL_FN)
def test_kl_loss_matches_reference(case):
    inputs = tensors(case["inputs"])
    fn, mask = KL_FN.get(case["registry"])(**case["args"]), inputs.pop("action_mask")
    same(
        fn.calculate_kl(inputs["logprob"], inputs["ref_logprob"], inputs.get("old_logprob")) * mask,
        case["outputs"]["kl"],
    )
    loss, metrics = fn.calculate_kl_loss(response_mask=mask, **inputs)
    same(loss, case["outputs"]["loss"])
    same(metrics, case["metrics"])
    same(torch.autograd.grad(loss, inputs["logprob"])[0], case["outputs"]["grad"])


@cases(OTHER_CASES, lambda case: case["class"] == "GRPOGroupedAdvantage")
def test_group_advantage_matches_reference(case):
    given = [
        Experience(
            tokens=[0] * (1 + len(each["action_mask"])),
            action_mask=[0, *each["action_mask"]],
            logprobs=each.get("logprobs") and [0, *each["logprobs"]],
            group=each["task"],
            episode=each["run"],
            step=each["step"],
            reward=each["reward"],
            info={**each.get("info", {}), "index": index},
        )
        for index, each in enumerate(case["inputs"]["experiences"])
    ]
    result, metrics = getattr(advantages, case["class"])(**case["args"])(given)
    assert [each.info["index"] for each in result] == case["outputs"]["order"]
    for each, expected in zip(result, case["outputs"]["advantages"], strict=True):
        same(each.advantages[1:], expected)
    same(metrics, case["metrics"])


@pytest.mark.parametrize("name", list(KL_FN))
def test_p03_kl_gradient_is_finite_when_log_probs_are_100_apart(name):
    logprob = torch.tensor([[-100.5, -0.5, -1.0]], requires_grad=True)
    reference = torch.tensor([[-0.5, -100.5, -1.5]])
    loss, _ = KL_FN.get(name)().calculate_kl_loss(logprob, reference, torch.ones(1, 3), old_logprob=reference)
    loss.backward()
    assert loss.isfinite() and logprob.grad.norm().isfinite()
    assert logprob.grad[0, 0] <= 0 <= logprob.grad[0, 1] or name == "k1"


def test_backend_names_are_translated_and_unknown_inputs_dropped():
    class Inherits(PPOPolicyLossFn):
        pass

    ones = torch.ones(1, 2)
    loss = Inherits(clip_range=0.2)
    assert loss.select_keys == ["old_log_probs", "response_mask", "advantages"]
    assert loss(log_prob=-ones, old_log_probs=-ones, response_mask=ones, advantages=ones, other=1)[0] == -1
    assert loss(-ones, -ones, action_mask=ones, advantages=2 * ones)[0] == -2


def test_registry_takes_a_dotted_path_and_refuses_a_duplicate():
    assert POLICY_LOSS_FN.get("ding_llm.policies.losses.PPOPolicyLossFn") is PPOPolicyLossFn
    with pytest.raises(KeyError, match="force=True"):
        POLICY_LOSS_FN.register_module("ppo")(PPOPolicyLossFn)
    assert POLICY_LOSS_FN.register_module("ppo", force=True)(PPOPolicyLossFn) is PPOPolicyLossFn


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (PPOPolicyLossFn, "clip_range"),
        (lambda: PPOPolicyLossFn(clip_range=0.2, clip_ratio_c=1), "above 1"),
        (lambda: PPOPolicyLossFn("jax", 0.2), "Unknown backend"),
        (lambda: aggregate_loss(torch.ones(1, 1), torch.ones(1, 1), "token_mean"), "Did you mean 'token-mean'"),
        (PolicyLossFn, "abstract"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
