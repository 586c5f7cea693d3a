"""Updates of a whole model over real process groups, whose members are threads of this process."""

import queue
import threading
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.cluster.rendezvous import Rendezvous, gpu_of
from ding_llm.data import Problem, collate
from ding_llm.distributed.channels import broadcast
from ding_llm.distributed.channels.link import Link
from ding_llm.distributed.channels.updates import UpdateSender
from ding_llm.distributed.evaluator import ScoredWeights
from ding_llm.distributed.follower import Follower
from ding_llm.distributed.worker import pack_setup
from ding_llm.framework import Middleware, OnlineRLContext
from ding_llm.model.packed_layer import packed_layers
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import LazyWeights, shapes_of
from ding_llm.policies import LLMPolicy, inference
from ding_llm.rewards import RewardModel
from ding_llm.rollout import Workflows, engines
from ding_llm.rollout.engine import WeightsLost

PROBLEMS = [Problem("1+1=?", draw=0)]


class Hub:
    def __init__(self):
        self.queues = {node: queue.SimpleQueue() for node in (1, 2)}

    def send(self, nodes, message):
        for node in nodes:
            self.queues[node].put(message)

    def receive(self, node):
        if (message := self.queues[node].get()) is None:
            raise EOFError
        return message


class Run:
    """A learner that has moved away from its checkpoint, and two workers."""

    def __init__(self, cfg, dtype):
        self.learner, self.dtype, self.hub = LLMPolicy(cfg), dtype, Hub()
        torch.manual_seed(1)
        for weight in self.learner.sampler_weights().values():
            weight += 0.05 * torch.randn_like(weight)
        self.workers = [LLMPolicy(cfg), LLMPolicy(cfg)]
        for worker in self.workers:
            worker.models.engine_dtype = dtype
        self.followers = [Follower(worker, Link(self.hub, at, [0]), at) for at, worker in enumerate(self.workers, 1)]
        self.sender = UpdateSender(self.hub, self.learner.device, None, 60)

    def send(self, version, before_fetch=lambda names: None, nodes=(1, 2), give_up=lambda: False):
        weights = self.learner.sampler_weights()

        def fetch(names, dtype):
            before_fetch(names)
            return [weights[name].to(dtype) for name in names]

        gpu = gpu_of(self.learner.device)
        self.sender.send(
            version, LazyWeights(shapes_of(weights), fetch), self.dtype, dict.fromkeys(nodes, gpu), give_up
        )

    def gap(self, worker):
        rows = worker.rollout(PROBLEMS)
        own = [tiny.own_logprobs(self.learner.model, row).detach().cpu().numpy() for row in rows]
        return np.abs(np.concatenate([row.logprobs[row.action_mask] for row in rows]) - np.concatenate(own)).mean()


@pytest.fixture
def start(model_dir):
    runs = []

    def start(*overrides, architecture="llama", dtype=torch.float32):
        runs.append(Run(tiny.config(model_dir(architecture), *overrides), dtype))
        return runs[-1]

    yield start
    for run in runs:
        run.sender._leave_groups()
        run.hub.send((1, 2), None)
        run.sender.close()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_model_arrives_a_layer_at_a_time_in_the_engines_dtype(start, monkeypatch, device):
    run = start(f"model.device={device}", architecture="glm4_moe", dtype=torch.bfloat16)
    carry, sent, living, most_alive = broadcast.Group.broadcast, defaultdict(int), [], []

    def watched(group, buffer):
        sent[group] += buffer.nbytes
        living.append((group, weakref.ref(buffer.untyped_storage())))
        most_alive.append(sum(owner is group and storage() is not None for owner, storage in living))
        return carry(group, buffer)

    monkeypatch.setattr(broadcast.Group, "broadcast", watched)
    run.send(3)
    weights = run.learner.sampler_weights()
    in_bf16 = 2 * sum(weight.numel() for weight in weights.values())
    assert len(sent) == 3 and all(in_bf16 < size < 1.05 * in_bf16 for size in sent.values())
    assert len(most_alive) == 3 * 5 and max(most_alive) <= 2
    for worker in run.workers:
        held = worker.sampler_weights()
        assert sum(weight.nbytes for weight in held.values()) < 1.05 * in_bf16
        for name, weight in weights.items():
            is_exact = "norm" in name or name.endswith("mlp.gate.weight")
            assert torch.equal(held[name], weight if is_exact else weight.bfloat16()), name
        assert worker.version == 3 and run.gap(worker) < 0.02
    assert run.gap(LLMPolicy(run.learner.cfg)) > 0.1


def test_what_an_engine_keeps_in_fp32_is_not_rounded():
    names = ["mixer.A_log", "mlp.router.weight", "mlp.gate.weight", "mlp.gate_proj.weight"]
    (layer,) = packed_layers({f"layers.0.{name}": torch.ones(3, 3) for name in names}, torch.bfloat16)
    assert list(layer.dtypes.values()) == [torch.float32] * 3 + [torch.bfloat16]


@pytest.mark.parametrize("engine", ["auto", "vllm"])
def test_weights_for_a_vllm_in_fp16_are_not_rounded_to_bf16(make_cfg, monkeypatch, engine):
    monkeypatch.setattr(engines, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    cfg = make_cfg(f"rollout.engine={engine}")
    assert engines.engine_dtype(cfg, torch.device("cuda")) == torch.bfloat16
    assert engines.engine_dtype(cfg.replace({"vllm.args": {"dtype": "float16"}}), torch.device("cuda")) == torch.float32


def test_an_update_does_not_wait_for_an_environment(start):
    run, waits, goes_on = start(), threading.Event(), threading.Event()

    async def workflow(episode):
        await episode.generate([1, 7])
        waits.set()
        await episode.call(goes_on.wait, 60)
        await episode.generate([1, 8])
        return 0

    run.send(0)
    with ThreadPoolExecutor() as pool:
        playing = pool.submit(
            run.workers[0].rollout, PROBLEMS, 1, workflows=Workflows(run.learner.cfg, None, None, workflow)
        )
        assert waits.wait(60)
        run.send(1)
        assert not playing.done()
        goes_on.set()
    assert [set(row.versions[row.action_mask]) for row in playing.result()] == [{0}, {1}]


def test_a_model_that_the_users_code_has_stays_the_same_for_a_job(start):
    run = start()
    worker, follower = run.workers[0], run.followers[0]
    run.send(0)
    with ThreadPoolExecutor() as pool:
        with follower.job():
            weight = worker.model.model.norm.weight
            before = weight.detach().clone()
            run.learner.sampler_weights()["model.norm.weight"].add_(1)
            sending = pool.submit(run.send, 1)
            while not (follower._waiting_updates or sending.done()):
                wait([sending], 0.01)
            assert set(worker.rollout(PROBLEMS, 1)[0].versions[-1:]) == {0}
            assert torch.equal(weight, before)
        with follower.job():
            assert worker.version == 1
            assert torch.equal(weight, before + 1)
        sending.result()


def test_a_job_is_redone_if_a_reward_has_missed_the_model_because_only_the_engine_had_the_weights(start, monkeypatch):
    monkeypatch.setattr(inference, "make_engine", lambda *_: SimpleNamespace(update_weights=lambda *_: None))
    run = start()
    worker, follower = run.workers[0], run.followers[0]
    run.send(1)
    with pytest.raises(WeightsLost), follower.job(), suppress(Exception):
        _ = worker.model
    run.send(1)
    with follower.job():
        torch.testing.assert_close(worker.model.state_dict(), run.learner.model.state_dict(), rtol=0, atol=0)


def test_nothing_samples_from_half_an_update(start):
    run = start()
    run.send(0)

    def interrupt(names):
        if ".1." in names[0]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run.send(1, interrupt)
    for worker in run.workers:
        with pytest.raises(WeightsLost):
            worker.rollout(PROBLEMS)
    run.send(2, nodes=[2])
    assert run.gap(run.workers[1]) < 1e-5
    run.send(3)
    assert run.gap(run.workers[0]) < 1e-5 and run.workers[1].version == 3


def test_a_worker_that_cannot_load_an_update_says_so_and_holds_up_no_other(start, monkeypatch):
    run = start()
    monkeypatch.setattr(run.workers[0].models, "receive", lambda weights: 1 / 0)
    run.send(1)
    assert run.gap(run.workers[1]) < 1e-5 and isinstance(run.followers[0].error, ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):
        run.workers[0].rollout(PROBLEMS)


def test_a_wait_for_a_worker_that_hangs_has_an_end(start):
    run = start()
    run.send(0)
    with run.workers[0].lock:
        run.sender._timeout_s = 0.2
        with pytest.raises(TimeoutError, match=r"distributed\.timeout_s=0\.2"):
            run.send(1)
    run.sender._timeout_s = 60
    run.send(2)
    assert [worker.version for worker in run.workers] == [2, 2]


def test_a_store_can_still_write_its_last_entry_after_the_sender_has_closed():
    sender = UpdateSender(Hub(), torch.device("cpu"), None, 60)
    file = Path(sender._address)
    store = Rendezvous(1, "gloo", 60, str(file)).store()
    store.set_timeout(timedelta(seconds=1))
    sender.close()
    assert not file.exists()
    store.add("cleanup", 1)  # As its destructor does, where an error would abort the process.
    file.unlink()


def test_no_nccl_group_has_two_processes_of_one_gpu():
    gpus = {1: "b", 2: "a", 3: "b", 4: "c", 5: None}
    assert broadcast.plan_groups("a", gpus) == [("nccl", [1, 4]), ("nccl", [3]), ("gloo", [2, 5])]
    assert broadcast.plan_groups(None, gpus) == [("gloo", [1, 2, 3, 4, 5])]


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
def test_the_weights_that_an_evaluator_scores_are_saved_after_the_learner_has_trained_on(make_cfg, lora):
    policy = LLMPolicy(make_cfg("train.lr=0.1", *lora))
    policy.forward(collate(tiny.experiences()))
    policy.save_model("then")
    scored = ScoredWeights(policy)
    policy.forward(collate(tiny.experiences()))
    scored.save_model(Path("best"))
    best, then = (load_file(next(Path(folder).glob("*.safetensors"))) for folder in ("best", "then"))
    torch.testing.assert_close(best, then, rtol=0, atol=0)


def test_reward_models_load_before_the_engine_starts(make_cfg, monkeypatch):
    config = tiny.model_config("llama", num_labels=1)
    AutoModelForSequenceClassification.from_config(config).save_pretrained("judge")
    tiny.make_tokenizer().save_pretrained("judge")
    policy, load, had_engine = LLMPolicy(make_cfg()), RewardModel._load, []
    monkeypatch.setattr(RewardModel, "_load", lambda *given: had_engine.append(policy.has_engine) or load(*given))
    tiny.run_loop(policy.cfg, policy, RewardModel("judge"))
    assert had_engine == [False] and policy.has_engine


def test_what_follows_an_implicit_kl_stays_on_the_learner(make_cfg):
    class Own(Middleware):
        per_group = True

        def __call__(self, ctx):
            pass

    class Clipping(mw.reward_mapper):
        def __call__(self, ctx):
            super().__call__(ctx)

    def taken(*overrides):
        policy = LLMPolicy(make_cfg("distributed.collectors=1", *overrides))
        cfg, reward = policy.cfg, tiny.share_of_a
        steps = [Own(), mw.reward_mapper(cfg, reward, policy=policy), mw.greedy_baseline(cfg, policy, reward), Own()]
        chains = steps, [Clipping(cfg, reward, policy=policy)]
        return [len(mw.rollout_collector(cfg, policy).take_over([], chain)) for chain in chains]

    policy = LLMPolicy(make_cfg("algorithm.implicit_kl_coef=0.1"))
    assert not Clipping(policy.cfg, tiny.share_of_a, policy=policy).ends_on_learner  # That would skip its call.
    assert taken() == [4, 1]
    assert taken("algorithm.implicit_kl_coef=0.1") == [3, 0]


def test_a_warning_on_the_learner_is_no_change_to_what_collectors_are_sent(make_cfg, caplog):
    policy = LLMPolicy(make_cfg("algorithm.implicit_kl_coef=0.1"))
    mapper = mw.reward_mapper(policy.cfg, tiny.share_of_a, policy=policy)
    ctx = OnlineRLContext(trajectories=policy.rollout(PROBLEMS))
    begun = mapper.begin_in_collector(ctx)
    ctx.trajectories[0].reward = None
    before = pack_setup(policy, policy.cfg.distributed, mapper).data
    mapper.end_on_learner(ctx, begun)
    assert "have no score" in caplog.text and pack_setup(policy, policy.cfg.distributed, mapper).data == before


def test_an_implicit_kl_is_taken_off_once_if_the_learner_ends_a_step_again(make_cfg):
    policy = LLMPolicy(make_cfg("algorithm.implicit_kl_coef=5"))
    mapper = mw.reward_mapper(policy.cfg, tiny.share_of_a, policy=policy)
    policy.model.lm_head.weight.data *= 3
    ctx = OnlineRLContext(trajectories=policy.rollout([Problem("1+1=?")]))
    begun = mapper.begin_in_collector(ctx)
    mapper.end_on_learner(ctx, begun)
    once = [row.reward for row in ctx.trajectories]
    mapper.end_on_learner(ctx, begun)
    assert [row.reward for row in ctx.trajectories] == once != [row.raw_reward for row in ctx.trajectories]


def test_the_overlong_penalty_goes_by_the_limit_that_the_collector_had(make_cfg):
    settings = "algorithm.implicit_kl_coef=1e-9", "algorithm.overlong_buffer_tokens=2", "rollout.on_truncation=score"
    policy = LLMPolicy(make_cfg(*settings))
    mapper = mw.reward_mapper(policy.cfg, tiny.share_of_a, policy=policy)
    ctx = OnlineRLContext(trajectories=policy.rollout(PROBLEMS))
    begun = mapper.begin_in_collector(ctx)
    policy.cfg.rollout.max_new_tokens = 12
    mapper.end_on_learner(ctx, begun)
    assert {round(row.raw_reward - row.reward, 6) for row in ctx.trajectories if row.truncated} == {1}


def test_rounded_weights_are_neither_saved_nor_trained_until_a_checkpoint_replaces_them(make_cfg):
    policy = LLMPolicy(make_cfg())
    state, batch = policy.state_dict(), collate(tiny.experiences())
    policy.models.are_rounded = True
    for use in (policy.state_dict, lambda: policy.save_model("saved"), lambda: policy.forward(batch)):
        with pytest.raises(InputError, match="Save and train on the learner"):
            use()
    policy.load_state_dict(state)
    policy.forward(batch)
    assert policy.version == 1 and not Path("saved").exists()


@pytest.mark.parametrize("data", ["problems", "pairs"])
def test_an_evaluation_alone_loads_no_fp32_model_where_the_engine_computes_in_bf16(make_cfg, monkeypatch, data):
    load, dtypes = ModelSource.load_weights, []

    def watched(*arguments, **options):
        module = load(*arguments, **options)
        dtypes.append(module.lm_head.weight.dtype)
        return module

    monkeypatch.setattr(ModelSource, "load_weights", watched)
    monkeypatch.setattr(engines, "pick_compute_dtype", lambda cfg, device: torch.bfloat16)
    rows = tiny.rows(2) if data == "problems" else [{"prompt": "1", "chosen": "a", "rejected": "b"}]
    settings = ["algorithm.name=dpo", "model.frozen_dtype=bfloat16", "rollout={}"] if data == "pairs" else []
    cfg = make_cfg(f"data.path={tiny.write_jsonl('data.jsonl', rows)}", *settings)
    assert recipes.evaluate(cfg, cfg)
    assert dtypes and set(dtypes) == {torch.bfloat16}


def test_auto_prefers_vllm_for_several_ranks_on_gpus(make_cfg, monkeypatch):
    monkeypatch.setattr(engines, "find_spec", bool)
    monkeypatch.setattr(engines, "wants_triton", lambda cfg, device: True)
    configs = [make_cfg(f"distributed.learners={ranks}") for ranks in (1, 2)]
    source = ModelSource(configs[0].model.path)
    assert [engines.engine_name(cfg, source, torch.device("cuda")) for cfg in configs] == ["torch", "vllm"]
