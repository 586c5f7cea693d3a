import json
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset

from ding_llm import utils
from ding_llm._core.plugins import accepted
from ding_llm.data import Experience
from ding_llm.framework import OnlineRLContext
from ding_llm.middleware import advantage_estimator
from ding_llm.policies import advantages, entropy, losses
from ding_llm.policies.kl import KL_FN
from ding_llm.policies.losses import POLICY_LOSS_FN, PolicyLossFn, PPOPolicyLossFn, aggregate_loss

REFERENCE = Path(__file__).parents[1] / "reference"
LOSS_CASES = json.loads((REFERENCE / "losses.json").read_text())
OTHER_CASES = json.loads((REFERENCE / "advantages.json").read_text())


def cases(source, keep):
    chosen = [candidate for candidate in source if keep(candidate)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[candidate["name"] for candidate in chosen])


def tensors(inputs):
    made = {
        name: torch.from_numpy(np.array(value, {"expert_mask": bool, "step": int, "group": int}.get(name, float)))
        if isinstance(value, list)
        else value
        for name, value in inputs.items()
    }
    if "logprob" in made:
        made["logprob"].requires_grad_()
    return made


def as_in_trinity(cls, case):
    """The reference numbers are Trinity-RFT's, whose defaults these arguments bring back."""
    theirs = {"paper_gradient": False, "exact_gradient": False, "zero_lone_rewards": False}
    theirs |= {"epsilon_low_prime": 0.4, "epsilon_high_prime": 0.4}
    return cls(**accepted(cls, theirs) | case["args"])


def same(actual, expected):
    if isinstance(expected, dict):
        assert actual == pytest.approx(expected, rel=1e-6, abs=1e-8)
    else:
        actual = actual.detach() if isinstance(actual, torch.Tensor) else actual
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@cases(LOSS_CASES, lambda case: True)
@pytest.mark.parametrize("junk", [None, torch.nan])
def test_loss_matches_reference(case, junk):
    """With NaN off the mask, this is P02."""
    inputs = tensors(case["inputs"])
    if junk is not None:
        for name in inputs.keys() - {"action_mask", "expert_mask", "step"}:
            inputs[name].data[inputs["action_mask"] == 0] = junk
    assert POLICY_LOSS_FN.get(case["registry"]) is getattr(losses, case["class"])
    loss, metrics = as_in_trinity(getattr(losses, case["class"]), case)(**inputs)
    same(loss, case["loss"])
    same(metrics, case["metrics"])
    same(torch.autograd.grad(loss, inputs["logprob"])[0], case["grad"])


@cases(OTHER_CASES, lambda case: case["kind"] == "interface")
def test_loss_interface(case):
    cls = getattr(losses, case["class"])
    assert cls.default_args() == case["outputs"]["default_args"]
    for backend, keys in case["outputs"]["select_keys"].items():
        assert cls(backend=backend, **cls.default_args()).select_keys == keys


@cases(OTHER_CASES, lambda case: case["kind"] == "kl_loss")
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


@cases(OTHER_CASES, lambda case: case["kind"] == "group_advantage")
def test_group_advantage_matches_reference(case):
    given = [
        Experience(
            tokens=[0] * (1 + len(fields["action_mask"])),
            action_mask=[0, *fields["action_mask"]],
            logprobs=fields.get("logprobs") and [0, *fields["logprobs"]],
            group=fields["task"],
            episode=fields["run"],
            step=fields["step"],
            reward=fields["reward"],
            info={**fields.get("info", {}), "index": index},
        )
        for index, fields in enumerate(case["inputs"]["experiences"])
    ]
    result, metrics = as_in_trinity(getattr(advantages, case["class"]), case)(given)
    assert [row.info["index"] for row in result] == case["outputs"]["order"]
    if "random" in case:
        same(
            *(
                sorted(max(row, key=abs) for row in rows)
                for rows in ([row.advantages for row in result], case["outputs"]["advantages"])
            )
        )
    else:
        for experience, expected in zip(result, case["outputs"]["advantages"], strict=True):
            same(experience.advantages[1:], expected)
    same(metrics, case["metrics"])


@cases(OTHER_CASES, lambda case: case["kind"] == "token_advantage")
@pytest.mark.parametrize("junk", [None, torch.nan])
def test_token_advantage_matches_reference(case, junk):
    inputs = tensors(case["inputs"])
    mask = inputs["action_mask"]
    for name, values in inputs.items():
        if junk is not None and values.ndim == 2 and name != "action_mask":
            values[mask == 0] = junk
    cls = advantages.ADVANTAGE_FN.get(case["registry"])
    assert cls.__name__ == case["class"] and cls.compute_in_trainer()
    result, metrics = as_in_trinity(cls, case)(inputs)
    for name, expected in case["outputs"].items():
        same(result[name], expected)
    same(metrics, case["metrics"])


@cases(OTHER_CASES, lambda case: case["kind"] == "kl_penalty")
def test_kl_penalty_matches_reference(case):
    result, metrics = KL_FN.get(case["registry"])(**case["args"]).apply_kl_penalty_to_reward(tensors(case["inputs"]))
    same(result["token_level_rewards"], case["outputs"]["token_level_rewards"])
    same(metrics, case["metrics"])


@cases(OTHER_CASES, lambda case: case["kind"] == "kl_adaptive")
def test_adaptive_kl_matches_reference(case):
    fn = KL_FN.get(case["registry"])(**case["args"])
    for update, expected in zip(case["inputs"]["updates"], case["outputs"]["kl_coef"], strict=True):
        fn.update_kl_coef(**update)
        same(fn.kl_coef, expected)
    fn.update_kl_coef(0.0, 10**6)
    assert fn.kl_coef > 0


@cases(OTHER_CASES, lambda case: case["kind"] == "entropy")
def test_entropy_bonus_matches_reference(case):
    bonus, metrics = getattr(entropy, case["class"])(**case["args"])(**tensors(case["inputs"]))
    same(bonus, case["outputs"]["bonus"])
    same(metrics, case["metrics"])


@cases(OTHER_CASES, lambda case: case["kind"] == "function")
def test_function_matches_reference(case):
    name, args, inputs, expected = case["class"], case["args"], case["inputs"], case["outputs"]["value"]
    if name == "replace_dataset_column":
        result = utils.replace_dataset_column(
            Dataset.from_dict(inputs["dataset"]), new_column=inputs["new_column"], **args
        )
        assert (result.to_dict(), result.column_names) == (expected, case["outputs"]["columns"])
    elif name == "mu_schedule_function":
        same([losses.mu_schedule_function(step, **args) for step in inputs["global_step"]], expected)
    elif name.endswith("soft_gate_function"):
        same(losses.SAPOPolicyLossFn(**args).soft_gate_function(**tensors(inputs)), expected)
    elif "row" in inputs:
        row = {key: np.nan if value is None else value for key, value in inputs["row"].items()}
        same(getattr(utils, name)(row, **args), expected)
    else:
        same(getattr(utils if "tapeagents" in case["name"] else losses, name)(**tensors(inputs), **args), expected)


def test_every_algorithm_case_of_the_reference_is_run():
    run = {
        "interface",
        "kl_loss",
        "group_advantage",
        "token_advantage",
        "kl_penalty",
        "kl_adaptive",
        "entropy",
        "function",
    }
    assert {case["kind"] for case in OTHER_CASES} - run == {"priority", "beta_estimator", "selector"}  # test_curriculum
    assert {case["registry"] for case in LOSS_CASES} == set(POLICY_LOSS_FN) and len(list(POLICY_LOSS_FN)) == 15


def test_only_column_of_a_dataset_can_be_replaced():
    assert utils.replace_dataset_column(Dataset.from_dict({"a": [1, 2]}), "a", [3, 4]).to_dict() == {"a": [3, 4]}


def test_whitening_fewer_than_two_tokens_gives_zero():
    for mask in ([[0, 1]], [[0, 0]]):
        assert losses.masked_whiten(torch.tensor([[1.0, 5.0]]), torch.tensor(mask)).tolist() == [[0, 0]]


def test_value_loss_takes_the_larger_error():
    values = torch.tensor([[0.9, 0.2, -2.0, torch.nan]], requires_grad=True)
    loss, metrics = losses.value_loss(values, torch.zeros(1, 4), torch.ones(1, 4), torch.tensor([[1, 1, 1, 0]]))
    same(metrics, {"vf_loss": (0.5**2 + 0.8**2 + 3**2) / 6, "vf_clipfrac": 1 / 3})
    same(torch.autograd.grad(loss, values)[0], [[0, -0.8 / 3, -1, 0]])


def test_sapo_paper_gradient_is_1_on_policy_and_fades():
    logprob, ones = torch.tensor([[0.0, 0.5, 3.0]], dtype=torch.float64, requires_grad=True), torch.ones(1, 3)
    loss = losses.SAPOPolicyLossFn(paper_gradient=True)(logprob, 0 * ones, ones, ones)[0]
    ratio = logprob.detach().exp()
    gate = (ratio - 1).sigmoid()
    weights = -3 * torch.autograd.grad(loss, logprob)[0]
    same(weights, 4 * gate * (1 - gate) * ratio)
    assert weights[0, 0] == pytest.approx(1) and weights[0, 2] < 1e-6


@pytest.mark.parametrize("share", [0.0, 0.3, 1.0])
def test_exact_jsd_advantage_gives_the_gradient_of_the_divergence(share):
    logits = torch.tensor([2.0, 0.0, -1.0], dtype=torch.float64, requires_grad=True)
    student, teacher = logits.log_softmax(0), torch.tensor([0.1, 0.6, 0.3], dtype=torch.float64).log()
    near = min(max(share, 1e-6), 1 - 1e-6)
    mixture = (near * teacher.exp() + (1 - near) * student.exp()).log()
    divergence = sum(
        w * (logprobs.exp() * (logprobs - mixture)).sum() for w, logprobs in ((near, teacher), (1 - near, student))
    )
    batch = {"old_logprob": student.detach()[None], "teacher_logprobs": teacher[None], "action_mask": torch.ones(1, 3)}
    advantage = advantages.JSDAdvantage(share, exact_gradient=True)(batch)[0]["advantages"][0]
    expected = torch.autograd.grad(divergence / (near * (1 - near)), logits, retain_graph=True)[0]
    torch.testing.assert_close(
        torch.autograd.grad(-(advantage * student.exp()).sum(), logits)[0], expected, rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("name", ["step_wise_grpo", "gigpo"])
def test_episode_counts_by_its_highest_step_and_only_if_that_is_scored(name):
    steps = [(0, 1, 1.0), (0, 0, None), (1, 0, 5.0), (1, 1, 0.0), (2, 0, 9.0), (2, 1, None)]
    given = [Experience([0, 0], [0, 1], episode=run, step=step, reward=reward) for run, step, reward in steps]
    ctx = OnlineRLContext(trajectories=given)
    advantage_estimator({"algorithm.advantage": name})(ctx)
    assert sorted((row.episode, np.sign(row.advantages[1])) for row in ctx.trajectories) == [(0, 1)] * 2 + [(1, -1)] * 2


@pytest.mark.parametrize(("args", "kept"), [({}, [0, 2]), ({"min_reward": 1}, [0, 2, 3, 4])])
def test_raft_keeps_the_best_replies(args, kept):
    given = [Experience([0, 0], [0, 1], group=index > 2, reward=reward) for index, reward in enumerate([1, 0, 1, 1, 1])]
    assert advantages.RAFTAdvantageFn(**args)(given) == (
        [given[index] for index in kept],
        {"filtered_count": 5 - len(kept)},
    )


@pytest.mark.parametrize("name", list(KL_FN))
def test_kl_gradient_is_finite_when_log_probs_are_100_apart(name):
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
        (lambda: PPOPolicyLossFn(clip_range=None), "clip_range"),
        (lambda: PPOPolicyLossFn(clip_range=0.2, clip_ratio_c=1), "above 1"),
        (lambda: PPOPolicyLossFn("jax", 0.2), "Unknown backend"),
        (lambda: aggregate_loss(torch.ones(1, 1), torch.ones(1, 1), "token_mean"), "Did you mean 'token-mean'"),
        (PolicyLossFn, "abstract"),
        (lambda: losses.GSPOLossFn(clip_range=-1), "clip range"),
        (lambda: losses.SFTPhiLossFn(cutoff_prob=0), "cutoff_prob"),
        (lambda: losses.SAPOPolicyLossFn(tau_pos=2), "tau_neg"),
        (lambda: losses.RECPolicyLossFn(clip_mode="oneside"), "Did you mean 'one-side'"),
        (lambda: losses.RECPolicyLossFn(epsilon_low=0), "epsilon_low"),
        (lambda: losses.DPOLossFn()(*torch.ones(3, 3, 2)), "pairs of rows"),
        (
            lambda: losses.MIXCHORDPolicyLossFn(clip_range=0.2)(*torch.ones(4, 2, 2), torch.ones(2), torch.arange(2)),
            "same step",
        ),
        (lambda: KL_FN.get("k1")(adaptive=True), "target_kl"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    "cls", [registry.get(name) for registry in (POLICY_LOSS_FN, advantages.ADVANTAGE_FN, KL_FN) for name in registry]
)
def test_a_class_has_the_defaults_that_a_config_gives_it(cls):
    def settings(part):
        nested = {name: settings(value) for name, value in vars(part).items() if hasattr(value, "default_args")}
        return {name: value for name, value in vars(part).items() if isinstance(value, int | float | str)} | nested

    assert settings(cls()) == settings(cls(**cls.default_args()))
    assert all(settings(cls()).get(name, True) for name in ("paper_gradient", "exact_gradient", "zero_lone_rewards"))
