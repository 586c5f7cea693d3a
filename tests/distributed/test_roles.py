"""Collectors and the evaluator as Ray actors, on a cluster of two nodes."""

import asyncio
import os
import signal
import socket
import threading
from pathlib import Path

import clusters
import pytest
import tiny
import torch

from ding_llm import InputError, recipes
from ding_llm import middleware as mw
from ding_llm.cluster.connection import ray_session
from ding_llm.cluster.placement import learner_session, places_for_ranks
from ding_llm.cluster.scheduling import on_this_node
from ding_llm.config import load_config
from ding_llm.data import Problem
from ding_llm.envs import RunningTotal
from ding_llm.framework import Middleware, OnlineRLContext, task
from ding_llm.framework.chain import walk
from ding_llm.model.weight_stream import by_layer
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.engine import WeightsLost
from ding_llm.runs import compare

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("roles")]


@pytest.fixture(scope="module")
def cluster():
    with clusters.two_nodes() as started:
        yield started


@pytest.fixture
def spread(cluster, make_cfg):
    return lambda *overrides: make_cfg(f"distributed.address={cluster.address}", "train.lr=1e-2", *overrides)


class Broken(Exception):
    pass


def weights(policy):
    return torch.cat([tensor.flatten() for tensor in policy.sampler_weights().values()])


def run(cfg, reward, steps, rows=12, policy=None, extra=()):
    policy, seen = policy or LLMPolicy(cfg), []
    extra = [lambda ctx: seen.append(ctx.rollouts), *extra]
    return policy, tiny.run_loop(cfg, policy, reward, steps, tiny.rows(rows), extra), seen


def first_time(name):
    with open(name, "a") as file:
        file.write(".")
        return file.tell() == 1


def unlucky_policy(cfg):
    """One collector's engine loses its weights at version 1. Another collector dies halfway through version 3."""

    class Unlucky(LLMPolicy):
        def rollout(self, *arguments, **options):
            if self.version == 1 and first_time("lost"):
                raise WeightsLost
            return super().rollout(*arguments, **options)

        def load_sampler_weights(self, version, weights):
            if version == 3 and first_time("killed-in-update"):
                layers = by_layer(weights)
                next(layers), next(layers), os.kill(os.getpid(), signal.SIGKILL)
            super().load_sampler_weights(version, weights)

    return Unlucky(cfg)


def test_two_collectors_on_two_nodes_repeat_one_process_although_they_are_killed(spread, caplog, monkeypatch):
    import ray

    def reward(prompts, completions, trainer_state, **kwargs):
        if task.router.is_active:
            Path(f"node-{ray.get_runtime_context().get_node_id()}").touch()
            if trainer_state.global_step == 2 and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
        if trainer_state.global_step == 0 and first in prompts:  # All of one collector's first share.
            raise Broken
        return [sum(text.encode()) % 7 for text in completions]

    def held_out_reward(completions):
        scored.append(completions)
        return [sum(text.encode()) % 5 for text in completions]

    def evaluated_run(cfg, policy):
        evaluator = mw.interaction_evaluator(cfg, policy, tiny.rows(20)[15:], reward=held_out_reward)
        return run(cfg, reward, 4, policy=policy, extra=[evaluator])

    monkeypatch.setattr(ray, "put", None)  # No model goes into the object store.
    settings = "rollout.prompts_per_step=3", "algorithm.kl_coef=0.01", "data.shuffle=false", "eval.every=2"
    first, scored = "0+0=?", []
    alone, expected, samples = evaluated_run(cfg := spread(*settings), LLMPolicy(cfg))
    evaluations, scored = scored, []
    policy, history, seen = evaluated_run(cfg := spread(*settings, "distributed.collectors=2"), unlucky_policy(cfg))
    assert scored == evaluations and len(scored) >= 3
    for ours, theirs in zip(seen, samples, strict=True):
        assert [(row.group, row.tokens.tolist(), row.versions.tolist(), row.reward) for row in ours] == [
            (row.group, row.tokens.tolist(), row.versions.tolist(), row.reward) for row in theirs
        ]
    start = weights(LLMPolicy(alone.cfg))
    tiny.assert_close(weights(policy) - start, weights(alone) - start, 1e-3)
    for ours, theirs in zip(history, expected, strict=True):
        untimed = {name: value for name, value in theirs.items() if "time" not in name}
        assert {name: ours[name] for name in untimed} == pytest.approx(untimed, abs=1e-4)
    assert history[0]["failed_rewards"] == 4
    assert len(list(Path().glob("node-*"))) == 2
    assert [step["collectors/restarts"] for step in history] == [0, 0, 1, 2]
    assert "died, so a new one takes over" in caplog.text and "needs the weights again" in caplog.text
    assert not policy.has_engine


def assert_sampling_keys_held(rollouts, evals):
    assert all(row["kept"] for row in rollouts)
    assert any(row["completion"].endswith(("b", "1")) for row in rollouts)
    assert not any({"b", "1"} & set(row["completion"][:-1]) for row in rollouts)
    assert [result["reward"] for result in evals] == pytest.approx([result["greedy_reward"] for result in evals])


@pytest.mark.extended
def test_each_role_follows_its_sampling_keys_beside_ranks(spread):
    Path("mine.py").write_text("def count(completions, **kwargs):\n    return [c.count('a') for c in completions]\n")
    data = f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows(4))}", "eval.path=data.jsonl", "reward=mine.py:count"
    roles = "distributed.collectors=1", "distributed.learners=2", "distributed.evaluator=true"
    sampling = "rollout.top_p=0.9", "rollout.top_k=20", "rollout.stop=['b', '1']", "eval.temperature=0"
    recipes.train(spread(*data, *roles, *sampling, "algorithm.kl_coef=0.1", "train.tokens_per_microbatch=20"))
    metrics, rollouts, evals = (tiny.read_jsonl(f"run/{name}.jsonl") for name in ("metrics", "rollouts", "evals"))
    assert len(metrics) == 2 and max(step["logprob_gap"] for step in metrics) < 1e-5
    assert_sampling_keys_held(rollouts, evals)


@pytest.mark.extended
def test_an_evaluators_replacement_scores_the_weights_that_it_is_said_to(spread):
    def reward(completions):
        if task.router.is_active and first_time("killed"):
            clusters.until(Path("trained").exists)
            os.kill(os.getpid(), signal.SIGKILL)
        return [sum(text.encode()) for text in completions]

    class Scores(list, Middleware):
        def __call__(self, ctx):
            if ctx.train_iter == 3:
                Path("trained").touch()

        def on_evaluation(self, ctx):
            self.append((ctx.train_iter, ctx.eval_value))

    results = []
    for roles in (["distributed.evaluator=true"], []):
        policy = LLMPolicy(cfg := spread(*roles, "train.lr=0.1"))
        results.append(Scores())
        evaluator = mw.interaction_evaluator(cfg, policy, tiny.rows(20)[15:], reward=reward)
        run(
            cfg,
            lambda completions: [sum(text.encode()) for text in completions],
            3,
            12,
            policy,
            [evaluator, results[-1]],
        )
    assert results[0] == results[1] and len({score for _, score in results[0]}) == 2 and Path("killed").exists()


@pytest.mark.cuda
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_weights_reach_a_collector_over_nccl(make_cfg):
    cfg = make_cfg("model.device=cuda", "rollout.engine=torch", "distributed.collectors=1", "train.lr=1e-2")
    _, history, _ = run(cfg, lambda completions: [sum(text.encode()) % 7 for text in completions], 3)
    assert all(step["logprob_gap"] < 0.02 and step["grad_norm"] > 0 for step in history)


def test_async_run_is_bounded_corrected_and_loses_no_problem(spread, model_dir):
    """Through the recipe, with an evaluator of its own, a reward file and a limit in epochs."""
    Path("mine.py").write_text("def count(completions, **kwargs):\n    return [c.count('a') for c in completions]\n")
    data = f"data.path={tiny.write_jsonl('data.jsonl', tiny.rows(15))}", "eval.path=data.jsonl", "eval.every=2"
    roles = "distributed.collectors=1", "distributed.max_staleness=2", "distributed.evaluator=true"
    guard = "max_failed_steps=9"  # At this rate, two steps of lag open a gap in log-probs that would stop the run.
    sampling = "rollout.top_p=0.99", "rollout.top_k=25", "rollout.stop=['b', '1']", "eval.temperature=0"
    cfg = spread(
        *data, *roles, *sampling, guard, "reward=mine.py:count", "checkpoint.every=1", "eval.samples_per_prompt=2"
    )
    recipes.train(cfg)
    metrics, rollouts, evals = (tiny.read_jsonl(f"run/{name}.jsonl") for name in ("metrics", "rollouts", "evals"))
    assert len(metrics) == 8 and metrics[-1]["epoch"] == 1
    assert sorted(row["prompt"] for row in rollouts) == sorted(row["prompt"] for row in tiny.rows(15) * 4)
    assert 0 < max(step["staleness"] for step in metrics) <= 2
    assert all(0.5 < step["importance/mean"] < 2 for step in metrics)
    assert metrics[0]["collectors/weight_sync_time"] > 0
    assert [result["train_iter"] for result in evals] == [0, 2, 4, 6, 8]
    assert_sampling_keys_held(rollouts, evals)
    (setting,) = compare("run").settings
    assert [point.score.value for point in setting.curve] == pytest.approx([result["reward"] for result in evals])
    assert len(tiny.read_jsonl("run/eval_scores.jsonl")) == 5 and metrics[0]["eval_time"] > 0
    # What was kept as the best is what was scored, not what the learner had by then.
    best = max(evals, key=lambda result: result["reward"])
    again = recipes.evaluate(load_config(cfg, ["model.path=run/checkpoints/eval", "out=again"]))
    assert again["reward"] == best["reward"]


def test_weights_change_in_flight_and_collectors_run_only_so_far_ahead(spread):
    """The second problem's episodes wait for the first training step, halfway through."""

    async def workflow(episode):
        Path(f"begun-{episode.problem.draw}").touch()
        await episode.generate([1, 7])
        if episode.problem.draw == 1:
            await episode.call(clusters.until, Path("published").exists)
            for _ in range(20):
                await asyncio.sleep(0.02)
                await episode.generate([1, 8])
        return episode.sample

    def note(ctx):
        drawn.append(fetcher.scheduler.position)
        versions.append({int(version) for row in ctx.rollouts for version in row.versions[row.action_mask]})
        if ctx.total_step == 0:
            assert clusters.until(Path("begun-1").exists)
        yield
        if ctx.total_step == 0:
            threading.Timer(0.1, Path("published").touch).start()

    sizes = "rollout.prompts_per_step=1", "rollout.max_turns=30", "rollout.max_new_tokens=2"
    cfg = spread("distributed.collectors=1", "distributed.max_staleness=1", *sizes)
    policy, buffer, drawn, versions = LLMPolicy(cfg), mw.experience_buffer(cfg), [], []
    with task.start(ctx=OnlineRLContext()):
        task.use(fetcher := mw.problem_fetcher(cfg, tiny.rows()))
        task.use(mw.rollout_collector(cfg, policy, workflow=workflow))
        task.use(note)
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.trainer(cfg, policy))
        task.run(3)
        assert drawn == [2, 3, 3] and versions[:2] == [{0}, {0, 1}]

        # A second trainer doubles the lag, which nothing had announced.
        task.use(mw.trainer(cfg, policy))
        task.run(3)
        assert task.ctx.info_for_logging["collectors/stale_samples"] > 0
        assert min(versions[-1]) >= policy.version - 2 - 1


@pytest.mark.extended
def test_an_error_in_a_collector_ends_the_run_with_its_type_and_traceback(spread):
    def my_reward(completions, **kwargs):
        raise Broken("no luck")

    with pytest.raises(Broken, match="no luck") as caught:
        run(spread("distributed.collectors=1", "distributed.max_staleness=1"), my_reward, 5)
    assert "in my_reward" in "".join(caught.value.__notes__)


def test_a_collector_that_keeps_dying_ends_the_run(spread):
    with pytest.raises(RuntimeError, match=r"collector 1 died, and distributed\.max_restarts=0"):
        run(spread("distributed.collectors=1", "distributed.max_restarts=0"), lambda completions: os._exit(1), 5)


def test_a_wait_for_a_collector_has_an_end(spread):
    with pytest.raises(TimeoutError, match=r"distributed\.timeout_s=0\.5"):
        run(spread("distributed.collectors=1", "distributed.timeout_s=0.5"), tiny.share_of_a, 1)


def test_what_cannot_be_sent_is_named(spread):
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to a worker process: .*lock"):
        run(spread("distributed.collectors=1"), lambda completions: [lock.locked()] * len(completions), 1)


def test_gpus_are_shared_out_by_ray(spread, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cfg, device = spread("distributed.collectors=1"), torch.device("cuda:1")
    with learner_session(cfg.distributed, cfg.vllm, device) as ray:

        def place():
            return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]

        here = ray.get_runtime_context().get_node_id()
        task_here = ray.remote(num_cpus=0, num_gpus=1, scheduling_strategy=on_this_node(ray))(place)
        assert ray.get(task_here.remote()) == (here, "0")
        # The other node could hold all three.
        with places_for_ranks(ray, 3, 1, 60) as places:
            first, *others = ray.get([ray.remote(**options)(place).remote() for options in places])
        assert first == (here, "0") and len(set(others)) == 2 and here not in dict(others)
    for size, words in [(5, "needs 6 GPUs, and Ray has 5"), (4, "4 GPUs of one machine, and none has more than 3")]:
        cfg.vllm.tensor_parallel_size = size
        with pytest.raises(InputError, match=words), learner_session(cfg.distributed, cfg.vllm, device):
            pass


def test_the_gpus_of_the_learners_vllm_are_kept_from_the_evaluator(spread, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    cfg = spread("distributed.evaluator=true", "vllm.tensor_parallel_size=2")
    with learner_session(cfg.distributed, cfg.vllm, torch.device("cuda")) as ray:
        here = ray.get_runtime_context().get_node_id()
        place = ray.remote(num_cpus=0, num_gpus=1)(lambda: ray.get_runtime_context().get_node_id())
        assert ray.get(place.remote()) != here
    cfg.vllm.tensor_parallel_size = 3
    with pytest.raises(InputError, match="needs 6"), learner_session(cfg.distributed, cfg.vllm, torch.device("cuda")):
        pass


def test_collectors_score_for_remax_and_the_learner_takes_an_implicit_kl_off(spread):
    class Shop:
        def reset(self, **row):
            self.price = row["answer"]

        def buy(self) -> str:
            """Buy something."""
            return "done"

    def run(*roles):
        cfg = spread("algorithm.name=remax", "algorithm.implicit_kl_coef=5", "rollout.prompts_per_step=3", *roles)
        policy = LLMPolicy(cfg)

        def price(environments):
            assert not (roles and policy.models.loaded("reference")), "A collector has loaded the reference."
            return [shop.price or None for shop in environments]

        with task.start(ctx=OnlineRLContext()):
            policy.model.lm_head.weight.data *= 3
            seen = []
            task.use(mw.problem_fetcher(cfg, tiny.rows(3)))
            task.use(mw.rollout_collector(cfg, policy, Shop))
            task.use(mw.reward_mapper(cfg, price, policy=policy))
            task.use(mw.greedy_baseline(cfg, policy, price))
            task.use(lambda ctx: seen.append((ctx.trajectories, ctx.info_for_logging))).run(2)
        rows, metrics = seen[-1]
        assert all(row.reward < row.raw_reward > row.extras["reward_baselines"] for row in rows)
        assert metrics["groups_without_baseline"] == 1 and policy.has_engine != bool(roles)
        logged = [metrics[name] for name in ("reward", "raw_reward", "greedy_reward", "unscored")]
        return [*logged, *(value for row in rows for value in (row.reward, row.extras["reward_baselines"]))]

    assert run("distributed.collectors=2") == pytest.approx(run(), rel=1e-4)


@pytest.mark.extended
def test_a_collector_with_rounded_weights_refuses_to_save_them(spread, monkeypatch):
    monkeypatch.setattr("ding_llm.rollout.engines.pick_compute_dtype", lambda *_: torch.bfloat16)
    cfg = spread("distributed.collectors=1")
    policy = LLMPolicy(cfg)

    class Saver(Middleware):
        per_group = True

        def __call__(self, ctx):
            policy.save_model("saved")

    with pytest.raises(InputError, match="Save and train on the learner"), task.start(ctx=OnlineRLContext()):
        task.use(mw.problem_fetcher(cfg, tiny.rows())).use(mw.rollout_collector(cfg, policy)).use(Saver()).run(1)


def test_a_wrong_token_is_refused(cluster, monkeypatch):
    import ray

    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    with monkeypatch.context() as changes:
        changes.setenv("RAY_AUTH_TOKEN", "0" * 64)
        tokens.reset_cache()
        with pytest.raises(InputError, match="RAY_AUTH_TOKEN"), ray_session(cluster.address):
            pass
    tokens.reset_cache()


@pytest.mark.extended
def test_refills_and_rounds_of_seeds_run_ahead_too(spread):
    cfg = spread("distributed.collectors=1", "distributed.max_staleness=1", "rollout.env_steps_per_collect=20")
    policy, seen = LLMPolicy(cfg), []
    with task.start(ctx=OnlineRLContext()):
        task.use(mw.StepCollector(cfg, policy, lambda: RunningTotal(2)))
        task.use(lambda ctx: seen.append([problem.draw for problem in ctx.problems]))
        task.run(2)
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7]] and task.ctx.env_step == 64
    with task.start(ctx=OnlineRLContext()):
        steps = mw.problem_fetcher(cfg, tiny.rows()), mw.rollout_collector(cfg, policy)
        cfg.algorithm.max_refills = 2
        refiller = mw.group_refiller(cfg, *steps, mw.reward_mapper(cfg, lambda completions: [0] * len(completions)))
        refiller.close()  # As after an earlier task.
        task.use(refiller).run(2)
    assert [problem.draw for problem in task.ctx.problems] == [*range(6, 12)]
    assert task.ctx.info_for_logging["dropped_groups"] == 6 and task.ctx.info_for_logging["unscored"] == 0


class OwnTraining(LLMPolicy):
    """Never counts a version."""

    def forward(self, data):
        self.model.lm_head.weight.data *= 2
        return {"total_loss": 0.0}


def test_a_users_own_parts_behave_as_in_one_process(spread):
    def fetch(ctx):
        ctx.keep("cursor")
        ctx.cursor = getattr(ctx, "cursor", 0) + 1
        ctx.problems = [Problem("1+1=?", index=ctx.cursor)]
        yield
        ended.append((ctx.total_step, ctx.rollouts[0].problem.index, ctx.train_output))

    def feed(ctx):
        ctx.train_data, cfg.rollout.temperature = "batch", 0.5
        ctx.rollouts[0].action_mask[-1] = False  # Writable.

    def reward(completions):
        if not scale["now"]:
            raise Broken
        return [scale["now"]] * len(completions)

    cfg, ended, scale = (
        spread("distributed.collectors=1", "distributed.max_staleness=2", "max_failed_steps=1"),
        [],
        {"now": 1},
    )
    policy, timer = OwnTraining(cfg), mw.StepTimer()
    with task.start(ctx=OnlineRLContext()):
        task.use(fetch).use(collector := mw.rollout_collector(cfg, policy)).use(mw.reward_mapper(cfg, reward))
        task.use(feed).use(mw.trainer(cfg, policy)).use_wrapper(timer).run(5)
        assert ended == [(step, step + 1, {"total_loss": 0.0}) for step in range(5)] and "fetch" in timer.records

        collector(by_hand := OnlineRLContext(problems=[Problem("2", index=99)]))
        row = by_hand.rollouts[0]
        assert (row.problem.index, row.temperature, row.reward) == (99, 0.5, None)
        own = tiny.own_logprobs(policy.model, row, 0.5).detach().numpy()
        assert row.logprobs[row.action_mask] == pytest.approx(own, abs=1e-3)

        scale["now"] = 0
        with pytest.raises(Broken) as caught:
            task.run(2)
        assert "in reward" in "".join(caught.value.__notes__)
        scale["now"] = 7
        task.run(2)
        assert task.ctx.rollouts[0].reward == 7 and [index for _, index, _ in ended] == [*range(1, 8)]


@pytest.mark.extended
def test_the_steps_that_a_collector_takes_over_are_its_children_for_one_run(spread):
    def fetch(ctx):
        ctx.keep("finished")
        ctx.problems = [Problem("1+1=?", index=ctx.total_step)]
        if ctx.total_step == 3:
            task.finish = True
        yield
        ctx.finished = [*getattr(ctx, "finished", []), ctx.rollouts[0].reward]

    def note(ctx):
        children.append(walk([collector])[2:])
        is_last.append(task.finish)

    cfg = spread("distributed.collectors=1", "distributed.max_staleness=2")
    collector, children, is_last = mw.rollout_collector(cfg, LLMPolicy(cfg)), [], []
    first = mw.reward_mapper(cfg, lambda completions: [1] * len(completions))
    second = mw.reward_mapper(cfg, lambda completions: [2] * len(completions))
    with task.start(ctx=OnlineRLContext()):
        task.use(fetch).use(collector).use(first).use(note).run(2)
        task.replace(second).run()
        assert list(task.state_dict()["middleware"]) == ["rollout_collector", "reward_mapper"]
    assert children == [[fetch, first]] * 2 + [[fetch, second]] * 2
    assert is_last == [False, False, False, True]
    assert task.ctx.finished == [1, 1, 2, 2]


@pytest.mark.extended
def test_a_broken_environment_is_not_hidden_by_a_healthy_one(spread):
    Path("envs.py").write_text(
        "from ding_llm.envs import RunningTotal\n"
        "class Bad(RunningTotal):\n    def step(self, action): raise KeyError('bad')\n"
    )
    cfg = load_config(
        spread("distributed.collectors=1"),
        [
            "data.tasksets=[{name: a, env: 'envs.py:Bad', seeds: 2}, {name: b, env: 'envs.py:RunningTotal', seeds: 2}]",
            "rollout.prompts_per_step=4",
            "rollout.max_turns=1",
        ],
    )
    with pytest.raises(KeyError, match="bad"), task.start(ctx=OnlineRLContext()):
        task.use(mw.problem_fetcher(cfg)).use(mw.rollout_collector(cfg, LLMPolicy(cfg))).run(4)


def test_an_adapter_is_followed_and_only_a_reward_in_the_collector_sees_environments(spread):
    def reward(completions, environments, trainer_state):
        if trainer_state.global_step < 2 and not task.router.is_active:
            return [sum(str(text).encode()) % 7 for text in completions]
        return [env.score if env else 0 for env in environments]

    class Shop:
        def reset(self):
            self.score = 1

        def buy(self) -> str:
            """Buys."""
            return "done"

    cfg = spread("distributed.collectors=1", "rollout.max_turns=1", "lora.rank=2", "train.lr=0.1")
    policy, buffer, seen = LLMPolicy(cfg), mw.experience_buffer(cfg), []
    with pytest.raises(InputError, match="which is in a collector"), task.start(ctx=OnlineRLContext()):
        task.use(mw.interaction_evaluator(cfg, policy, Shop, reward=reward, sets={"shop": tiny.rows(2)}))
        task.use(mw.problem_fetcher(cfg, tiny.rows())).use(mw.rollout_collector(cfg, policy, Shop))
        task.use(lambda ctx: None).use(mw.reward_mapper(cfg, reward)).use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer)).use(mw.offpolicy_data_fetcher(cfg, buffer)).use(mw.trainer(cfg, policy))
        task.use(lambda ctx: seen.append((ctx.eval_value, ctx.train_output))).run(3)
    assert len(seen) == 2 and seen[0][0] == 1 and not policy.has_engine
    assert all(step["grad_norm"] > 0 and step["logprob_gap"] < 1e-5 for _, step in seen)


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "ray://127.0.0.1:{port}", "127.0.0.1"])
def test_a_wrong_address_is_refused_at_once(address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="Cannot join"), ray_session(address.format(port=unused.getsockname()[1])):
            pass
