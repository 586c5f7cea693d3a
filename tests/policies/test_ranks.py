"""A learner on several ranks, on real Ray, against the same learner in one process.

The policies of a process share their ranks, and one stays open. Only the tests that come last end them.
"""

import copy
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import peft
import psutil
import pytest
import tiny
import tiny_vision
import torch
from tiny import assert_close
from transformers import AutoModelForCausalLM

from ding_llm import InputError, evaluation
from ding_llm import middleware as mw
from ding_llm.cli import main
from ding_llm.cluster.connection import ray_session
from ding_llm.config import load_config
from ding_llm.data import Experience, Problem, collate
from ding_llm.errors import SaveError
from ding_llm.model.image_processor import image_processor
from ding_llm.model.weight_stream import by_layer
from ding_llm.policies import LLMPolicy
from ding_llm.policies.losses import masked_mean
from ding_llm.storage import gathered, load_state, save_state
from ding_llm.storage.stored_tensor import StoredTensor

sys.path.append(str(Path(__file__).parents[2]))

from benchmarks import rank_memory

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("ranks")]

FIXTURES = Path(__file__).parents[1] / "fixtures"
TWO = "distributed.learners=2"
SMALL = "train.lr=1e-3", "train.tokens_per_microbatch=24", "distributed.timeout_s=120"
NARROW = "model.frozen_dtype=bfloat16"
extended = pytest.mark.extended


@pytest.fixture(scope="module", autouse=True)
def running(model_dir):
    with ray_session():
        policy = LLMPolicy(tiny.config(model_dir(), *SMALL, TWO))
        policy.state_dict()
        yield policy
        from ding_llm.policies.learner.sharding import team

        if team._team:
            team._team.end()


@pytest.fixture
def pair(model_dir):
    """`pair("key=value", ...)` is a policy in one process, and the same on two ranks."""

    def make(*overrides, loss=None, architecture="llama"):
        cfg = tiny.config(model_dir(architecture), *SMALL, *overrides)
        return LLMPolicy(cfg, loss), LLMPolicy(load_config(cfg, [TWO]), loss)

    return make


def leaves(tree, path=()):
    if isinstance(tree, Mapping):
        tree = dict(tree)
    if isinstance(tree, list):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: value for name, branch in tree.items() for key, value in leaves(branch, (*path, name)).items()}


def assert_same_state(actual, expected, exact=False):
    """AdamW turns the rounding of a gradient near 0 into a whole step, so the moments are the sharper test."""
    actual, expected = leaves(gathered(actual)), leaves(gathered(expected))
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            size = value.abs().max().item()
            tolerance = 0 if exact else 1e-4 * size + 1e-8 if "moments" in key else 1e-4
            torch.testing.assert_close(
                actual[key], value, rtol=0, atol=tolerance, msg=lambda text, k=key: f"{k}: {text}"
            )
        else:
            assert actual[key] == pytest.approx(value)


def assert_same_metrics(actual, expected):
    for ours, theirs in zip(
        *(output if isinstance(output, list) else [output] for output in (actual, expected)), strict=True
    ):
        theirs = {key: value for key, value in theirs.items() if "time" not in key and value is not None}
        # Only one process holds a prefix across micro-batches, and rounding decides whether a row's KL is exactly 0.
        for work in ("trained_tokens", "microbatches", "skipped_rows"):
            theirs.pop(work, None)
        assert {key: ours[key] for key in theirs} == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def train_both(one, two, batch=None):
    batch = collate(tiny.experiences()) if batch is None else batch
    assert_same_metrics(metrics := two.forward(batch), one.forward(batch))
    assert_same_state(two.state_dict(), one.state_dict())
    return metrics


def rank_processes():
    return [process for process in psutil.Process().children(recursive=True) if process.name().startswith("ray::Rank")]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", "algorithm.kl_coef=0.1 algorithm.entropy_coef=0.01 train.weight_decay=0.1 train.max_grad_norm=0.1"),
        ("llama", "algorithm.kl_coef=0.1 model.fast_path=false train.minibatches=2 train.epochs_per_batch=2"),
        pytest.param("qwen3", "algorithm.kl_coef=0.1 train.activation_checkpointing=true", marks=extended),
        ("qwen3", f"algorithm.kl_coef=0.1 lora.rank=3 train.activation_checkpointing=true {NARROW}"),
        ("llama", "algorithm.name=ppo algorithm.kl_penalty_coef=0.1 train.epochs_per_batch=2 critic.lr=1e-3"),
        pytest.param("llama", "algorithm.name=ppo lora.rank=1 model.fast_path=false", marks=extended),
        ("llama", "algorithm.name=clipv"),
        ("llama", "algorithm.name=jsd algorithm.teacher_path={teacher} " + NARROW),
        ("deepseek_v3", ""),
        pytest.param("mixtral", "", marks=extended),
        pytest.param("cohere", "", marks=extended),
        # This tiny model magnifies the rounding that larger steps leave in its weights.
        pytest.param("gemma4_text", "train.lr=1e-5", marks=extended),
        pytest.param("gpt2", "lora.rank=2", marks=extended),
    ],
)
def test_run_has_the_same_samples_metrics_and_weights(architecture, settings, pair, model_dir):
    one, two = pair(*settings.format(teacher=model_dir(seed=1)).split(), architecture=architecture)
    expected, actual = (tiny.run_loop(learner.cfg, learner, steps=3) for learner in (one, two))
    assert_same_metrics(actual, expected)
    assert_same_state(two.state_dict(), one.state_dict())
    assert max(metrics["microbatches"] for metrics in actual) > 1
    assert max(metrics["grad_norm"] for metrics in actual) > 0


def test_a_wrapper_with_experts_trains_alike_where_only_one_rank_has_an_image():
    path = tiny_vision.save_model("model", "qwen3_5_moe", router_aux_loss_coef=0.5)
    cfg = tiny.config(path, *SMALL)
    one, two = LLMPolicy(cfg), LLMPolicy(load_config(cfg, [TWO]))
    processor = image_processor(one.models.source, cfg)
    tokens, spans = tiny_vision.tokens_and_spans(one.tokenizer, processor, "12", tiny_vision.image(), "=abc")
    mask = np.arange(len(tokens)) >= len(tokens) - 3
    row = Experience(tokens, mask, group=9, reward=0.0, advantages=mask * 1.0, images=spans)
    assert train_both(one, two, collate([row, *tiny.experiences()]))["balance_loss"] > 1
    train_both(one, two)
    two.load_state_dict(one.state_dict())
    assert_same_state(two.state_dict(), one.state_dict(), exact=True)


@pytest.mark.parametrize("name", [pytest.param("sft", marks=extended), "dpo"])
def test_offline_command_gives_the_same_run(name, model_dir, monkeypatch):
    monkeypatch.delattr("ding_llm.policies.learner.sharding.parked.ParkedWeights.update")  # The run has saved them.
    rows = [
        {"prompt": record["prompt"], "chosen": "abc"[: index % 3 + 1], "rejected": "h"}
        for index, record in enumerate(tiny.rows())
    ]
    tiny.write_jsonl("rows.jsonl", rows if name == "dpo" else tiny.rows())
    common = [f"model.path={model_dir()}", "model.device=cpu", f"algorithm.name={name}", *SMALL]
    common += ["data.path=rows.jsonl", "eval.path=rows.jsonl", "train.rows_per_batch=4", "checkpoint.every=1"]
    assert main(["train", *common, "out=one"]) == main(["train", *common, TWO, "out=two"]) == 0
    for file in ("metrics.jsonl", "evals.jsonl"):
        assert_same_metrics(tiny.read_jsonl(f"two/{file}"), tiny.read_jsonl(f"one/{file}"))
    assert_same_state(load_state("two/checkpoints/final"), load_state("one/checkpoints/final"))
    assert_same_state(*(AutoModelForCausalLM.from_pretrained(f"{out}/model").state_dict() for out in ("two", "one")))
    assert sorted(os.listdir("two/checkpoints/final/shards")) == ["0-rank0.safetensors", "0-rank1.safetensors"]


@pytest.mark.parametrize("collectors", [0, pytest.param(1, marks=extended)])
def test_run_goes_from_one_process_to_ranks_and_back_as_the_same_run(collectors, model_dir, monkeypatch):
    tiny.write_jsonl("rows.jsonl", tiny.rows())
    common = [f"model.path={model_dir()}", "model.device=cpu", *SMALL, f"reward={tiny.__file__}:share_of_a"]
    common += ["data.path=rows.jsonl", "rollout.prompts_per_step=3", "rollout.max_new_tokens=6", "resume=true"]
    assert main(["train", *common, "out=one", "train.steps=4"]) == 0
    assert main(["train", *common, "out=two", "train.steps=1"]) == 0
    with monkeypatch.context() as patch:
        patch.delattr(StoredTensor, "whole")
        patch.delattr("ding_llm.policies.learner.sharding.shard.Shard.scatter")  # Each rank reads its own rows.
        for steps in (2, 3):  # From a checkpoint of one process, and then from one of ranks.
            roles = TWO, f"distributed.collectors={collectors}"
            assert main(["train", *common, "out=two", f"train.steps={steps}", *roles]) == 0
    assert main(["train", *common, "out=two", "train.steps=4"]) == 0
    assert_same_metrics(tiny.read_jsonl("two/metrics.jsonl"), tiny.read_jsonl("one/metrics.jsonl"))
    assert_same_state(load_state("two/checkpoints/final"), load_state("one/checkpoints/final"))


def test_a_subclass_resumes_its_own_tensors_whole_and_the_weights_by_rows(make_cfg, monkeypatch):
    class Averaging(LLMPolicy):
        average = torch.zeros(3)

        def state_dict(self):
            return super().state_dict() | {"average": self.average}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.average = state["average"] * 2

    def run(steps, **attributes):
        cfg = mw.ding_init(make_cfg(*SMALL, TWO, "out=run", "resume=true"))
        policy = Averaging(cfg)
        vars(policy).update(attributes)
        tiny.run_loop(cfg, policy, steps=steps, extra=[mw.CkptSaver(policy, cfg.out)])
        return policy

    run(1, average=torch.ones(3))
    monkeypatch.delattr("ding_llm.policies.learner.sharding.shard.Shard.scatter")
    resumed = run(2)
    assert resumed.version == 2 and resumed.average.tolist() == [2, 2, 2]


def test_an_offline_evaluation_on_ranks_scores_as_one_process_does(make_cfg, model_dir, monkeypatch, running):
    tiny.write_jsonl("rows.jsonl", [{"prompt": "1", "chosen": "a", "rejected": "bc"}])
    run = make_cfg(*SMALL, "algorithm.name=dpo", "data.path=rows.jsonl", "rollout={}")
    trained = run.replace({"model.path": model_dir(seed=1)})
    expected = evaluation.evaluate(trained.replace({"out": "one"}), run)
    monkeypatch.setattr(evaluation, "_spread_over_gpus", lambda cfg: {"distributed.learners": 2})
    monkeypatch.delattr("ding_llm.model.source.ModelSource.load_weights")
    before = set(running.models.learner.team.models)
    assert evaluation.evaluate(trained.replace({"out": "two"}), run)["loss"] == pytest.approx(expected["loss"])
    assert running.models.learner.team.models <= before


def test_checkpointing_that_a_long_row_turns_on_leaves_the_results_as_they_are(pair, monkeypatch):
    asked = []
    needs = "ding_llm.policies.learner.sharding.models.needs_checkpointing"
    monkeypatch.setattr(needs, lambda *arguments: asked.append(arguments[-1]) or arguments[-1] > 100)
    one, two = pair()
    for lengths in ((5, 9), (5, 6), (5, 200)):
        batch = collate(tiny.experiences(lengths, group_size=2))
        assert_same_metrics(two.forward(batch), one.forward(batch))
    assert_same_state(two.state_dict()["optimizer"], one.state_dict()["optimizer"])
    shard = two.models.learner.team._own._shards[two.models.learner.number]
    assert len(asked) == 2 and shard._model.mode.checkpointed


def test_gradient_and_loss_do_not_depend_on_the_cut(make_cfg):
    batch, results = collate(tiny.experiences((2, 200, 17, 90, 5, 140, 60, 33), group_size=2)), []
    for settings in (["train.tokens_per_microbatch=1000"], [], [TWO]):
        policy = LLMPolicy(make_cfg("train.tokens_per_microbatch=210", "train.max_grad_norm=null", *settings))
        metrics, moments = policy.forward(batch), gathered(policy.state_dict())["optimizer"]["moments"]
        results.append((metrics, torch.cat([moment["exp_avg"].flatten() for moment in moments.values()])))
    assert [metrics["microbatches"] for metrics, _ in results] == [1, 4, 4]
    for metrics, gradient in results[1:]:
        assert metrics["total_loss"] == pytest.approx(results[0][0]["total_loss"], rel=1e-5)
        assert_close(gradient, results[0][1], 1e-5)


@pytest.mark.parametrize("count", [3, 1, 0])
def test_ranks_with_fewer_microbatches_or_none_keep_step(count, pair):
    one, two = pair("train.tokens_per_microbatch=1")
    train_both(one, two)
    rows = tiny.experiences()
    for row in rows[count:]:
        row.advantages = row.advantages * 0
    assert train_both(one, two, collate(rows))["microbatches"] == count


def test_loss_may_couple_rows_hold_anything_be_replaced_and_raise(pair):
    lock = threading.Lock()  # No pickle takes it.

    def coupled(logprob, action_mask):
        with lock:
            return -masked_mean(logprob, action_mask, axis=1).log_softmax(0)[0]

    coupled.couples_rows = True
    one, two = pair(loss=coupled)
    train_both(one, two)
    two.loss = lambda logprob: 1 / 0
    with pytest.raises(ZeroDivisionError):
        two.forward(collate(tiny.experiences()))
    one.loss = two.loss = lambda logprob, entropy, action_mask: masked_mean(entropy, action_mask)
    train_both(one, two)
    one.loss = two.loss = lambda logprob, action_mask: masked_mean(logprob, action_mask) * torch.inf
    before = copy.deepcopy(two.state_dict())
    assert two.forward(collate(tiny.experiences()))["nonfinite_steps"] == 1
    assert_same_state(two.state_dict()["model"], before["model"], exact=True)


def test_gradients_of_a_failed_step_are_dropped_before_the_engine_runs(pair):
    _, two = pair("train.tokens_per_microbatch=1")
    shard = two.models.learner.team._own._shards[two.models.learner.number]

    def has_gradients():
        return any(parameter.grad is not None for parameter in shard._parameters.values())

    def loss(logprob):
        if has_gradients():
            two.rollout([Problem("1+1=")])
            raise ValueError(f"kept in the step: {has_gradients()}")
        return logprob.sum()

    two.loss = loss
    with pytest.raises(ValueError, match="kept in the step: True"):
        two.forward(collate(tiny.experiences()))
    two.rollout([Problem("1+1=")])
    assert not has_gradients()


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_tied_weights_are_published_saved_and_scored_alike(lora, pair):
    one, two = pair(*lora, architecture="qwen3")
    train_both(one, two)
    rows, tokens = tiny.experiences(seed=1), torch.tensor([tiny.ids("1+2=3")])
    assert_same_metrics(two.evaluate(collate(rows)), one.evaluate(collate(rows)))
    np.testing.assert_allclose(*(np.concatenate(learner.reference_logprobs(rows)) for learner in (two, one)), atol=1e-5)
    assert_same_state(two.sampler_weights(), one.sampler_weights())
    follower = LLMPolicy(one.cfg)
    follower.load_sampler_weights(1, two.sampler_weights())
    two.save_model("saved")
    two.save_model("merged", merged=True)
    assert not two.models.loaded("policy")
    saved = [AutoModelForCausalLM.from_pretrained(name) for name in ("saved", "merged")]
    for model in (follower.model, *saved, two.model):
        assert_close(model(tokens).logits, one.model(tokens).logits)
        assert model.lm_head.weight is model.get_input_embeddings().weight


def test_a_tied_weight_loads_under_its_second_name(pair):
    one, two = pair(architecture="qwen3")
    two.state_dict()
    doubled = one.model.lm_head.weight.detach() * 2
    two.load_sampler_weights(1, {"lm_head.weight": doubled})
    assert torch.equal(two.sampler_weights()["model.embed_tokens.weight"], doubled)


def test_weights_are_fetched_by_layer_and_outlast_close(pair):
    one, two = pair()
    train_both(one, two)
    weights = two.sampler_weights()
    for _ in ("on the ranks", "parked"):
        assert_same_state(weights, one.sampler_weights())
        narrow = {name: weight for layer in by_layer(weights, torch.bfloat16) for name, weight in layer.items()}
        torch.testing.assert_close(narrow, {name: weights[name].bfloat16() for name in weights}, rtol=0, atol=0)
        two.close()
    two.save_model("saved")
    assert not two.models.loaded("policy")
    assert_same_state(AutoModelForCausalLM.from_pretrained("saved").state_dict(), one.model.state_dict())
    batch = collate(tiny.experiences(seed=1))
    assert_same_metrics(two.evaluate(batch), one.evaluate(batch))


def test_a_full_disk_at_close_loses_nothing_and_a_last_close_needs_none(pair, monkeypatch):
    def fail(parked, weights):
        raise OSError("No space left on device")

    monkeypatch.setattr("ding_llm.policies.learner.sharding.parked.ParkedWeights.update", fail)
    one, two = pair()
    train_both(one, two)
    with pytest.raises(SaveError, match="ranks still hold them"):
        two.close()
    train_both(one, two)
    two.models.outlasts_close = False
    for _ in range(2):
        two.close()
    with pytest.raises(InputError, match="has been closed"):
        two.save_model("saved")
    two.load_state_dict(one.state_dict())
    train_both(one, two)


@extended
def test_a_saved_adapter_goes_on_training_with_the_head_that_it_carries(model_dir):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    start = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model_dir()), settings)
    start.base_model.lm_head.weight.data *= 1.5
    start.save_pretrained("start")
    one, two = (LLMPolicy(tiny.config("start", *SMALL, NARROW, *ranks)) for ranks in ([], [TWO]))
    train_both(one, two)
    for policy, folder in ((one, "one"), (two, "two")):
        policy.save_model(folder, merged=True)
    assert_same_state(*(AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in ("two", "one")))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen2", {"init_lora_weights": "pissa", "bias": "all", "modules_to_save": ["lm_head"]}),
        pytest.param("llama", {"layer_replication": [(0, 2), (1, 2)]}, marks=extended),
    ],
)
def test_a_saved_adapter_that_changes_its_layers_trains_alike(architecture, settings, model_dir):
    tiny.save_adapter("start", model_dir(architecture), **settings)
    one, two = (LLMPolicy(tiny.config("start", *SMALL, "algorithm.kl_coef=0.1", *ranks)) for ranks in ([], [TWO]))
    train_both(one, two)
    for folder, merged in (("merged", True), ("adapter", False)):
        two.save_model(folder, merged)
        saved = LLMPolicy(tiny.config(folder))
        tokens = torch.tensor([tiny.ids("1+2=abc")])
        torch.testing.assert_close(saved.model(tokens).logits, one.model(tokens).logits, rtol=0, atol=1e-3)


def test_a_run_resumes_with_the_frozen_dtype_that_it_had(pair):
    state = pair("lora.rank=2", NARROW)[0].state_dict()
    resumed, loaded = pair("lora.rank=2")[1], pair("lora.rank=2")[1]
    resumed.load_state_dict(state | {"sizes": state["sizes"] | {"frozen_dtype": "bfloat16"}})
    assert resumed.frozen_dtype == "bfloat16"
    loaded.state_dict()
    with pytest.raises(InputError, match="held frozen weights in bfloat16"):
        loaded.load_state_dict(resumed.state_dict())


def test_no_rank_takes_more_memory_than_its_shard_and_two_layers(running, model_dir):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128, "num_hidden_layers": 10}
    for path in (model_dir(), tiny.save_model("large", dtype=torch.bfloat16, **sizes)):  # The first makes the imports.
        phases = rank_memory.measure_run(path, running, Path("run"))
        phases["load and resume"], resumed = rank_memory.measure_resume(path, running, Path("run"))
        resumed.close()
    assert not {name: phase for name, phase in phases.items() if max(phase.rises) > phase.bound}
    for rises, bound in (phases["load"], phases["load and resume"]):  # The shards themselves show.
        assert len(rises) == 2 and min(rises) > 0.7 * bound


def test_each_rank_holds_only_its_share_and_frees_it(pair, running):
    one, two = pair("algorithm.kl_coef=0.1", architecture="qwen3")
    train_both(one, two)
    save_state(two.state_dict(), "state")
    assert not two.models.loaded("policy")
    whole = 3 * 4 * one.model.num_parameters()
    assert all(0.45 < file.stat().st_size / whole < 0.55 for file in Path("state/shards").iterdir())
    shard = two.models.learner.team._own._shards[two.models.learner.number]
    two.close()
    running.models.free_memory()  # It comes after the call that frees the shard.
    assert not any(weight.to_local().untyped_storage().nbytes() for weight in shard._parameters.values())


def test_changes_from_outside_reach_the_shards_or_are_refused(pair):
    one, two = pair()
    for _ in range(2):  # Before the shards exist, and after.
        for policy in (one, two):
            policy.model.lm_head.weight.data *= 1.5
        train_both(one, two)
    for policy in (one, two):
        policy.load_sampler_weights(7, {"model.norm.weight": torch.full((32,), 0.5)})
    train_both(one, two)
    two.model.lm_head.requires_grad_(False)
    with pytest.raises(InputError, match="cannot freeze"):
        two.forward(collate(tiny.experiences()))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("", marks=extended),
        "algorithm.name=ppo lora.rank=2",
        "train.optimizer=sgd train.optimizer_args.momentum=0.9",
    ],
)
def test_checkpoint_goes_from_ranks_to_one_process_and_back(settings, pair):
    one, two = pair(*settings.split(), architecture="qwen3")
    tiny.run_loop(two.cfg, two)
    for source, target in ((two, one), (one, pair(*settings.split(), architecture="qwen3")[1])):
        save_state({"policy": source.state_dict(), "other": 1}, "state")  # Each replaces the other's.
        target.load_state_dict(load_state("state")["policy"])
        assert_same_state(target.state_dict(), two.state_dict(), exact=True)
    target.load_state_dict(two.state_dict())
    target.load_state_dict(target.state_dict())
    assert_same_metrics(tiny.run_loop(one.cfg, target), tiny.run_loop(one.cfg, one))
    assert_same_state(target.state_dict(), one.state_dict())


@pytest.mark.parametrize("folder", ["run/checkpoints/final", FIXTURES / "v2/checkpoint"])
def test_stored_checkpoints_load_into_ranks(folder):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)
    cfg = load_config("run/config.yaml", ["buffer.storage_type=queue"])
    one, two = LLMPolicy(cfg), LLMPolicy(load_config(cfg, [TWO]))
    one.load_state_dict(load_state(folder))
    for lazy in (True, False):
        two.load_state_dict(load_state(folder, lazy=lazy))
        assert_same_state(two.state_dict(), one.state_dict(), exact=True)
    assert_same_metrics(tiny.run_loop(cfg, two), tiny.run_loop(cfg, one))


def test_ranks_are_their_own_teacher_as_one_process_is(pair):
    policies = pair("algorithm.name=on_policy_distill", "algorithm.teacher_hint=answer")
    rows = tiny.experiences()
    one, two = (torch.tensor(np.concatenate(policy.teacher_logprobs(rows))) for policy in policies)
    assert_close(two, one)
    assert not policies[1].models.loaded("teacher")


def test_bad_input_is_refused_and_leaves_the_ranks_running(pair, make_cfg):
    one, two = pair()
    train_both(one, two)
    with pytest.raises(InputError, match="other weights than this model"):
        two.load_state_dict(LLMPolicy(make_cfg("lora.rank=2")).state_dict())
    with pytest.raises(InputError, match="no layer is named 'q_prj'"):
        LLMPolicy(make_cfg(TWO, "lora.rank=2", "lora.target_modules=q_prj")).state_dict()
    with pytest.raises(InputError, match="Another policy of this process is sharded over 2"):
        LLMPolicy(make_cfg("distributed.learners=3")).state_dict()
    train_both(one, two)


def test_interrupt_leaves_the_policy_usable(pair):
    one, two = pair()
    train_both(one, two)
    (rank,) = rank_processes()
    rank.suspend()
    threading.Timer(0.5, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            two.evaluate(collate(tiny.experiences()))
    finally:
        rank.resume()
    train_both(one, two)


def test_dead_rank_is_named_and_a_checkpoint_goes_on_with_three(pair):
    one, two = pair("algorithm.name=ppo")
    for policy in (one, two):
        tiny.run_loop(policy.cfg, policy)
    save_state(two.state_dict(), "state")
    (rank,), loss = rank_processes(), two.loss

    def fatal(logprob):  # Rank 0 then goes into the backward pass alone.
        rank.kill()
        return logprob.sum()

    two.loss = fatal
    for words in ("Rank 1 of the learner died", "ranks have ended.*died"):
        with pytest.raises(RuntimeError, match=words):
            tiny.run_loop(two.cfg, two)
    two.close()

    three = LLMPolicy(load_config(one.cfg, ["distributed.learners=3"]), loss)
    three.load_state_dict(load_state("state", lazy=True))
    assert_same_metrics(tiny.run_loop(one.cfg, three), tiny.run_loop(one.cfg, one))
    assert_same_state(three.state_dict(), one.state_dict())

    ranks = rank_processes()
    three.close()
    assert len(ranks) == 2 and not still_running(ranks)
    assert_same_state(three.sampler_weights(), one.sampler_weights())
    with pytest.raises(InputError, match="optimizer's state"):
        three.state_dict()


SCRIPT = """
import asyncio, itertools, sys
import tiny
from ding_llm.data import Experience, collate
from ding_llm.model.image_processor import image_processor
from ding_llm.policies import LLMPolicy

async def cell(path, fate):  # As in a notebook, an event loop is running.
    global policy
    policy, batch = LLMPolicy(tiny.config(path, "distributed.learners=2")), collate(tiny.experiences())
    policy.forward(batch)
    print("trained", flush=True)
    sys.stdin.readline()
    if fate == "fails":
        policy.models.check_token_id = lambda largest: None  # It would refuse the batch before any rank gets it.
        batch.tokens[0, 0] = 1000  # The only micro-batch goes to rank 1, for which rank 0 then waits.
    for _ in itertools.count() if fate != "ends" else ():
        policy.forward(batch)

asyncio.new_event_loop().run_until_complete(cell(*sys.argv[1:]))
"""


@pytest.mark.parametrize("fates", ["fails", pytest.param("ends interrupted killed", marks=extended)])
def test_no_process_outlives_a_script(fates, model_dir):
    """Each starts a Ray of its own, and none calls close(). They run side by side, as starting is slow."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    scripts, started, awaited = {}, [], []
    try:
        for fate in fates.split():
            with open(f"{fate}.log", "w") as log:
                command = [sys.executable, "-c", SCRIPT, model_dir(), fate]
                scripts[fate] = psutil.Popen(command, stderr=log, env=environment, **options)
        for fate, script in scripts.items():
            assert "trained\n" in script.stdout, Path(f"{fate}.log").read_text()
            started += (family := script.children(recursive=True))
            assert any(process.name().startswith("ray::Rank") for process in family)
            # After a kill, two agents of Ray's spend a fixed minute on trying to report it.
            awaited += [process for process in family if fate != "killed" or not process.name().endswith("Agent")]
            print(file=script.stdin, flush=True)
            if fate == "interrupted":
                os.killpg(script.pid, signal.SIGINT)  # As a terminal does.
            elif fate == "killed":
                script.kill()
        assert all((script.wait(60) == 0) == (fate == "ends") for fate, script in scripts.items())
        assert not still_running(awaited)
    finally:
        for process in [*scripts.values(), *started]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    logs = {fate: Path(f"{fate}.log").read_text() for fate in scripts}
    if fates == "fails":
        assert "IndexError" in logs["fails"] and "In rank 1 of the learner" in logs["fails"]
    else:
        assert [logs[fate].count("Traceback") for fate in ("ends", "interrupted")] == [0, 1]


def still_running(processes):
    """After up to a minute. A container may leave orphans unreaped."""
    for _ in range(120):
        alive = []
        for process in psutil.wait_procs(processes, 0.5)[1]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process.name())
        if not alive:
            break
    return alive
