"""The doctor's plan on paper, and the share of a GPU that vLLM gets by the same arithmetic."""

import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import manual
import pytest
import torch
import yaml

from ding_llm import cli, evaluation
from ding_llm.config import load_config
from ding_llm.doctor import Machine, plan
from ding_llm.model.config_source import ConfigSource
from ding_llm.model.memory import CUDA_CONTEXT
from ding_llm.model.workload import Workload
from ding_llm.policies import LLMPolicy, vllm_share
from ding_llm.policies.learner import models, sizes
from ding_llm.policies.learner.sharding.models import ShardedModels
from ding_llm.rollout import engines
from ding_llm.rollout.vllm.settings import sleeps

# 4.0B parameters, in few layers, which makes its skeleton quick to build.
WIDE = {
    **{"model_type": "llama", "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 4},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 32000, "max_position_embeddings": 32768},
}
PARAMETERS = 3_946_913_792
LONG = "rollout.prompts_per_step=512", "rollout.max_new_tokens=4096"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A folder with nothing but a config."""
    folder = tmp_path_factory.mktemp("wide")
    (folder / "config.json").write_text(json.dumps(WIDE | {"dtype": "bfloat16"}))
    return str(folder)


@pytest.fixture
def cfg_of(wide):
    return lambda *settings: load_config({"model.path": wide}, settings)


def test_the_command_plans_without_weights_data_or_gpus(wide, capsys):
    assert cli.main(["doctor", f"model.path={wide}", "--gpus", "2x80GB", "distributed.learners=2", "--ram=64GB"]) == 0
    report = capsys.readouterr().out
    assert all(words in report for words in ("GPU of rank 0", "GPU of rank 1", "weight update", "RAM", "It fits"))
    assert cli.main(["doctor", f"model.path={wide}", "--gpus", "2x80"]) == 1
    assert "  distributed.learners=2\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpus 8", "such as 8x80"),
        ("--gpus 0x80", "such as 8x80"),
        ("--gpus 8x0", "above 0"),
        ("--gpus 99999x80", "at most 4,096"),
        ("--ram nan", "--ram 256"),
        ("--nodes 2", "Give those of each"),
        ("--gpus 8x80 --nodes 0", "at least one machine"),
        ("--gpus 8x80 model.device=cpu", "Unset it"),
        ("--gpus 8x80 distributed.learners=8 train.optimizer=muon", "adamw or sgd"),
    ],
)
def test_bad_arguments_name_the_fix(words, message, wide, capsys):
    assert cli.main(["doctor", f"model.path={wide}", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_ranks_hold_their_share_of_every_model(cfg_of, wide):
    def training(*settings):
        return plan(cfg_of("distributed.learners=4", *settings), "4x80").layout.gpus[0].phases["training"]

    def per_parameter(parts):
        return sum(parts[name] for name in ("weights", "optimizer", "gradients")) / PARAMETERS

    assert per_parameter(training()) == 16 / 4
    assert per_parameter(training("algorithm.kl_coef=0.1")) == pytest.approx(18 / 4, rel=1e-3)
    assert per_parameter(training("algorithm.kl_coef=0.1", "model.frozen_dtype=float32")) == 20 / 4
    assert per_parameter(training("algorithm.name=ppo")) == 32 / 4
    teacher = "algorithm.name=on_policy_distill", f"algorithm.teacher_path={wide}"
    assert per_parameter(training(*teacher)) == pytest.approx(18 / 4, rel=1e-3)
    assert per_parameter(training("lora.rank=1", "algorithm.kl_coef=0.1")) == pytest.approx(2 / 4, rel=0.01)


def test_a_sleeping_vllm_keeps_its_context_and_parks_a_lora_base_in_ram(cfg_of):
    full, lora = (plan(cfg_of("distributed.learners=2", *more), "2x80").layout for more in ([], ["lora.rank=1"]))
    assert full.gpus[0].phases["training"]["vLLM itself"] > CUDA_CONTEXT
    assert "vLLM's weights" not in full.gpus[0].phases["training"]
    parked = lora.host.total("training") - full.host.total("training")
    assert parked == pytest.approx(2 * PARAMETERS, rel=0.01)


def test_vllm_takes_as_many_of_the_ranks_gpus_as_a_step_needs(cfg_of):
    def gpus(*settings):
        return plan(cfg_of("distributed.learners=6", *settings), "8x80").layout.vllm.gpus

    assert [gpus(), gpus("rollout.prompts_per_step=128", LONG[1]), gpus(*LONG)] == [1, 2, 4]
    assert [gpus(*LONG, "vllm.tensor_parallel_size=2"), gpus(*LONG, "vllm.kv_cache_gb=4")] == [2, 1]


def test_the_evaluator_gets_none_of_the_gpus_of_the_learners_vllm(cfg_of):
    def layout(*settings):
        return plan(cfg_of("distributed.evaluator=true", "eval.path=test.jsonl", *LONG, *settings), "8x80").layout

    beside_ranks = layout("distributed.learners=6")
    assert beside_ranks.fits and (beside_ranks.vllm.gpus, beside_ranks.gpus_needed) == (4, 7)
    assert layout("distributed.learners=2", "vllm.tensor_parallel_size=4").gpus_needed == 8
    assert layout("lora.rank=1", "vllm.tensor_parallel_size=2").gpus_needed == 4


@pytest.mark.parametrize(("version", "rounding"), [("0.32.0+cu130", 512 / 448), ("0.34.1.dev4", 1)])
def test_an_older_vllm_rounds_the_weights_that_it_parks(version, rounding, cfg_of, monkeypatch):
    Path("vllm.dist-info").mkdir()
    Path("vllm.dist-info/METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(Path.cwd())
    ram = plan(cfg_of("rollout.engine=vllm", "lora.rank=1"), "1x80").layout.host.phases["training"]
    assert ram["sleeping vLLM's weights"] == pytest.approx(rounding * 2 * PARAMETERS, rel=0.01)


def test_each_worker_of_vllm_has_a_table_of_tokens_in_ram(cfg_of):
    def table(*settings):
        fixed = "distributed.learners=2", "vllm.tensor_parallel_size=2", "rollout.max_concurrent_samples=100"
        return plan(cfg_of(*fixed, *settings), "2x80").layout.host.phases["sampling"]["vLLM's token tables"]

    assert [table(), table("vllm.max_context_tokens=1000")] == [2 * 100 * 32768 * 4, 2 * 100 * 1000 * 4]


def test_both_rows_of_a_pair_are_in_one_pass(cfg_of):
    def training_pass(name, row):
        settings = f"algorithm.name={name}", f"data.max_tokens={row}", "train.tokens_per_microbatch=512"
        return plan(cfg_of(*settings, "lora.rank=1"), "1x80").layout.gpus[0].phases["training"]["training pass"]

    assert training_pass("dpo", 2048) == training_pass("sft", 4096) > training_pass("sft", 2048)


@pytest.mark.parametrize(
    ("setting", "prompt", "rest"),
    [
        ("data.max_prompt_tokens=30000", 30000, 100),
        ("data.max_prompt_tokens=99999", 32668, 100),
        ("rollout.max_episode_tokens=300", 200, 100),
    ],
)
def test_rows_are_as_long_as_the_config_and_the_context_allow(setting, prompt, rest, cfg_of):
    work = Workload.at_limits(cfg_of(setting, "rollout.max_new_tokens=100"), "problems", 32768)
    assert (work.prompt, work.rest, work.longest_row) == (prompt, rest, prompt + rest)


def test_an_episode_without_a_limit_is_planned_with_all_its_turns(cfg_of):
    def planned(*settings):
        return plan(cfg_of("distributed.learners=2", "rollout.max_new_tokens=1000", *settings), "2x80")

    env = "env=ding_llm/RunningTotal-v0"
    single, episodes = planned(), planned(env)
    assert episodes.layout.budget.work.longest_episode == 512 + 20 * 1000 and "episode of 20,512" in str(episodes)
    assert episodes.layout.sizes.activation_checkpointing and not single.layout.sizes.activation_checkpointing
    assert episodes.layout.vllm == single.layout.vllm  # Most episodes are short, and need no larger batch.
    assert planned(env, "rollout.max_episode_tokens=1512").layout.sizes == single.layout.sizes


def test_a_reward_model_takes_its_room_from_the_collectors_cache(cfg_of, wide):
    roles = "distributed.collectors=2", "distributed.evaluator=true", "eval.path=test.jsonl", "lora.rank=1"
    reward = f"reward=[{{name: reward_model, args: {{path: {wide}, batch_size: 1}}}}]"
    plain, rewarded = (plan(cfg_of(*roles, *more), "4x80").layout for more in ([], [reward]))
    assert rewarded.fits and [place.name for place in rewarded.gpus] == ["learner", "collector", "evaluator"]
    assert plain.vllm.cache - rewarded.vllm.cache == pytest.approx(2 * PARAMETERS, rel=0.1)
    assert plain.gpus[0].peak == rewarded.gpus[0].peak


@pytest.mark.parametrize(
    ("settings", "machine", "key"),
    [
        ("", Machine(1, 24), "lora.rank"),
        ("distributed.learners=8", Machine(4, 80), "distributed.learners"),
        (
            "lora.rank=1 rollout.engine=vllm vllm.gpu_memory_utilization=0.05",
            Machine(1, 80),
            "vllm.gpu_memory_utilization",
        ),
        ("distributed.learners=4 vllm.tensor_parallel_size=3", Machine(4, 80), "vllm.tensor_parallel_size"),
        ("", Machine(ram_gb=32), "lora.rank"),
        ("lora.rank=1 distributed.learners=2", Machine(2, 80, ram_gb=28), "vllm.sleep"),
    ],
)
def test_each_remedy_fits_and_needs_all_its_changes(settings, machine, key, cfg_of):
    result = plan(cfg_of(*settings.split()), machine)
    assert not result.fits and key in result.remedies[0].changes
    for remedy in result.remedies:
        assert plan(cfg_of(*settings.split(), *str(remedy).split()), machine).fits
        assert not any(other.changes.items() < remedy.changes.items() for other in result.remedies)


def test_the_ram_of_each_machine_counts_only_its_own_processes(cfg_of):
    cfg = cfg_of("distributed.learners=2", "distributed.collectors=2")
    one, two = (plan(cfg, machine).layout.host.peak for machine in (Machine(4, 80), Machine(2, 80, nodes=2)))
    assert two < one
    assert not plan(cfg, Machine(4, 80, ram_gb=one / 1e9)).fits
    assert "It takes 4 GPUs, and there are 2." in plan(cfg, "2x80").layout.obstacles


@pytest.fixture
def started(monkeypatch):
    """`started(cfg)` is the config that a policy would start vLLM with on eight GPUs of 80 GB, and its sizes."""
    for module in (sizes, vllm_share, evaluation):
        monkeypatch.setattr(module, "follows_memory", lambda device: True)
    monkeypatch.setattr(sizes, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    monkeypatch.setattr(sizes, "total_bytes", lambda device: 80e9)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(models, "published_source", lambda cfg: ConfigSource(cfg.model.path))
    monkeypatch.setattr("ding_llm.policies.learner.sharding.models.find_spec", lambda package: True)
    monkeypatch.setattr(engines, "find_spec", lambda package: True)
    monkeypatch.setattr(ShardedModels, "gpus_of_ranks", lambda self: [*range(self._cfg.distributed.learners)])
    monkeypatch.setattr(engines, "VllmEngine", lambda cfg, *others: cfg)

    def start(cfg, free=80e9 - CUDA_CONTEXT, trains=True):
        monkeypatch.setattr(sizes, "free_bytes", lambda device: free)
        monkeypatch.setattr(engines.current_run, "is_among_peers", not trains)
        policy = LLMPolicy(cfg.replace({"rollout.engine": "vllm"}))
        policy.models.engine_dtype = None if trains else torch.bfloat16
        return policy.engine, policy.models.sizes

    return start


@pytest.mark.parametrize(
    "settings", [["lora.rank=1"], ["lora.rank=1", "vllm.sleep=false"], ["distributed.learners=4", *LONG]]
)
def test_a_run_takes_the_sizes_and_the_share_that_were_planned(settings, cfg_of, started):
    cfg = cfg_of("rollout.engine=vllm", *settings)
    layout, (given, chosen) = plan(cfg, "8x80").layout, started(cfg)
    assert layout.fits and chosen == layout.sizes
    assert (given.vllm.tensor_parallel_size, given.rollout.max_concurrent_samples) == (
        layout.vllm.gpus,
        layout.vllm.rows,
    )
    learner = sum(layout.budget.kept().values())
    if cfg.vllm.sleep is False:
        learner += layout.gpus[0].phases["training"]["training pass"]
    assert 0.75 < given.vllm.gpu_memory_utilization + learner / 80e9 < 0.9
    assert given.vllm.kv_cache_gb is None and cfg.vllm.gpu_memory_utilization is None


def test_a_policy_that_cannot_or_does_not_train_leaves_vllm_the_gpu(cfg_of, started):
    assert started(cfg_of())[0].vllm.gpu_memory_utilization < 0.2
    assert 0.8 < started(cfg_of(), trains=False)[0].vllm.gpu_memory_utilization < 0.9
    assert 0.3 < started(cfg_of(), free=40e9)[0].vllm.gpu_memory_utilization < 0.45
    huge_batch = cfg_of("lora.rank=1", "rollout.top_p=0.9", "rollout.prompts_per_step=2048", LONG[1])
    assert started(huge_batch)[0].vllm.gpu_memory_utilization < 0.3


def test_vllm_is_split_over_no_more_gpus_than_the_ranks_have_on_this_machine(cfg_of, started, monkeypatch):
    monkeypatch.setattr(ShardedModels, "gpus_of_ranks", lambda self: [0, 5, 6])
    assert started(cfg_of("distributed.learners=8", *LONG))[0].vllm.tensor_parallel_size == 2


def test_ranks_start_before_vllm_only_where_others_may_get_the_next_gpus(cfg_of, monkeypatch):
    monkeypatch.setattr("ding_llm.policies.learner.sharding.models.find_spec", lambda package: True)
    team = SimpleNamespace(gpus_here=[0, 3])
    monkeypatch.setattr("ding_llm.policies.learner.sharding.models.team_for", lambda cfg, device: team)

    def gpus(*settings, device="cuda"):
        ranks = ShardedModels(cfg_of("distributed.learners=2", *settings))
        ranks.device = torch.device(device)
        return ranks.gpus_of_ranks()

    assert gpus() == [] and gpus("distributed.address=auto") == gpus("distributed.evaluator=true") == [0, 3]
    assert gpus(device="cuda:3") == [0, 3]
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: True))  # By the script itself.
    assert gpus() == [0, 3]
    monkeypatch.setattr(engines.current_run, "is_among_peers", True)
    assert gpus("distributed.address=auto") == []


def test_a_scripts_own_rollout_beside_collectors_samples_on_the_ranks_gpus(cfg_of, started):
    collectors = "distributed.collectors=1", "vllm.tensor_parallel_size=4", "vllm.gpu_memory_utilization=0.9"
    given, alone = (started(cfg_of("distributed.learners=2", *more))[0] for more in (collectors, []))
    assert sleeps(given) and given.vllm == alone.vllm


def test_ranks_turn_checkpointing_on_before_a_row_that_would_not_fit(cfg_of, started):
    started(cfg_of())

    def checkpoints(row_tokens, *settings):
        ranks = LLMPolicy(cfg_of("distributed.learners=2", "rollout.engine=vllm", *settings)).models
        at_start = ranks.sizes_state()
        ranks.make_room_for(row_tokens)
        ranks.load_sizes_state(at_start)  # As a notebook that goes back to a checkpoint.
        ranks.make_room_for(row_tokens)
        return ranks.sizes.activation_checkpointing

    assert [checkpoints(1000), checkpoints(30_000)] == [False, True]
    assert not checkpoints(30_000, "train.activation_checkpointing=false")


@pytest.mark.parametrize(
    ("settings", "free", "spread"),
    [
        ("distributed.learners=6", 80e9, (1, 1)),
        ("distributed.learners=6", 10e9, (1, 4)),
        ("distributed.learners=16 algorithm.name=sft", 10e9, (8, 1)),
        ("", 10e9, (1, 1)),
    ],
)
def test_eval_spreads_a_large_model_over_the_gpus_of_its_run(settings, free, spread, cfg_of, started, monkeypatch):
    monkeypatch.setattr(evaluation, "free_bytes", lambda device: free)
    monkeypatch.setattr(engines, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    cfg = evaluation._for_evaluation_alone(cfg_of(*settings.split()))
    assert (cfg.distributed.learners, cfg.vllm.tensor_parallel_size) == spread


def test_collectors_that_share_a_gpu_get_the_same_cache_whoever_starts_first(cfg_of, started):
    cfg = cfg_of("distributed.collectors=2", "distributed.gpus_per_collector=0.5")
    first, second = (started(cfg, free, trains=False)[0].vllm for free in (79e9, 42e9))
    assert first == second and 10e9 < first.kv_cache_gb * 2**30 < 40e9 - 2 * PARAMETERS
    assert first.gpu_memory_utilization < 0.45


@pytest.mark.slow
def test_the_manuals_table_is_current_and_its_large_runs_fit_one_machine():
    script = runpy.run_path(str(manual.ROOT / "docs/memory_page.py"))
    assert script["page"]() == manual.read("docs/memory.md"), "Run: .venv/bin/python docs/memory_page.py"
    planned = []
    for language, code in manual.blocks("docs/distributed.md"):
        if language == "yaml":
            base = yaml.safe_load(code)
            machine = Machine(8, 80, 256, nodes=3 if "address" in base["distributed"] else 1)
            result = script["plan_of"](base["model"]["path"], machine, base=base)
            assert result.fits, result
            counts = result.layout.budget.policy.parameters
            planned.append((round(counts.total / 1e9, 1), bool(counts.adapter)))
    assert planned[:3] == [(14.8, False), (32.8, True), (70.6, True)]
