"""`Parallel.runner`, remote events, the exchangers and `Barrier`, on real Ray.

The functions that run in workers import what they need by themselves, so that most workers never load torch.
"""

import time
from pathlib import Path

import pytest

from ding_llm import InputError
from ding_llm.cluster.connection import ray_session
from ding_llm.distributed.channels.link import Channel
from ding_llm.framework import Parallel, task

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("parallel")]


@pytest.fixture(scope="module", autouse=True)
def _ray():
    with ray_session():
        yield


@pytest.mark.parametrize(
    ("how", "heard"),
    [
        pytest.param({"topology": "mesh"}, [[1, 2], [0, 2], [0, 1]], marks=pytest.mark.extended),
        ({"topology": "star"}, [[1, 2], [0], [0]]),
        pytest.param({"topology": "alone", "attach_to": [2]}, [[2], [2], [0, 1]], marks=pytest.mark.extended),
    ],
)
def test_events_reach_the_peers_of_a_topology(how, heard):
    def main(folder):
        got, me = [], task.router.node_id
        with task.start():
            task.on("hello", got.append)
            Path(folder, str(me)).touch()
            while len(list(Path(folder).iterdir())) < 3:
                time.sleep(0.01)
            task.emit("hello", -1, only_local=True)
            task.emit("hello", me, only_remote=True)
            task.router.link.send(Channel("done"), None)  # Arrives after the events.
            came = 0
            while came < len(heard[me]):
                came += len(task.router.link.take(Channel("done"), 30))
            task.sync()
            return sorted(got), task.labels

    results = Parallel.runner(3, labels={"mine"}, **how)(main, Path.cwd())
    assert results == [([-1, *peers], {"distributed", "mine", f"node.{node}"}) for node, peers in enumerate(heard)]
    assert not task.router.is_active


def test_stopping_finishes_the_peers():
    def main():
        if task.router.node_id == 7:  # Begins only once the first has left.
            while 5 not in task.router.link.departed:
                time.sleep(0.01)
        with task.start():
            task.use(lambda ctx: None)
            task.run(3 if task.router.node_id == 5 else None)
        return task.finish

    assert Parallel.runner(3, node_ids=5)(main) == [True] * 3


def test_a_failure_or_a_death_ends_all_nodes():
    def main(fail):
        if task.router.node_id == 1:
            fail()
        time.sleep(600)

    with pytest.raises(ZeroDivisionError, match="In node 1"):
        Parallel.runner(2)(main, lambda: 1 / 0)
    with pytest.raises(RuntimeError, match="Node 1 died"):
        Parallel.runner(2)(main, lambda: __import__("os")._exit(1))


def test_auto_recover_runs_main_again():
    def main(tries):
        with open("tries", "a") as file:
            file.write(".")
            return 1 / (file.tell() >= tries)

    assert Parallel.runner(1, auto_recover=True, max_retries=2)(main, 3) == [1]
    with pytest.raises(ZeroDivisionError):
        Parallel.runner(1, auto_recover=True, max_retries=1)(main, 9)
    assert Path("tries").read_text() == "." * 5


def test_bad_arguments_are_refused():
    with pytest.raises(InputError, match="mesh"):
        Parallel.runner(2, topology="mash")
    with pytest.raises(InputError, match="node_ids"):
        Parallel.runner(2, node_ids=[1])
    with pytest.raises(InputError, match="attach_to"):
        Parallel.runner(2, attach_to=["tcp://somewhere"])


def test_one_script_serves_a_learner_and_two_collectors(make_cfg):
    def language_model(cfg):
        import tiny

        from ding_llm import middleware as mw
        from ding_llm.framework import OnlineRLContext
        from ding_llm.policies import LLMPolicy

        mw.ding_init(cfg)
        policy, buffer = LLMPolicy(cfg), mw.experience_buffer(cfg)
        with task.start(ctx=OnlineRLContext()):
            task.add_role("collector" if task.router.node_id else "learner")
            task.use(mw.ContextExchanger())
            task.use(mw.ModelExchanger(policy))
            task.use(mw.problem_fetcher(cfg, tiny.rows(20)))
            task.use(mw.rollout_collector(cfg, policy))
            task.use(mw.reward_mapper(cfg, tiny.share_of_a))
            task.use(mw.advantage_estimator(cfg))
            task.use(mw.data_pusher(cfg, buffer))
            task.use(mw.offpolicy_data_fetcher(cfg, buffer))
            task.use(mw.trainer(cfg, policy))
            task.use(mw.ddp_termination_checker(max_train_iter=5))
            task.use(mw.CkptSaver(policy, cfg.out))
            task.use(mw.jsonl_logger())
            task.run()
        return task.ctx.env_step, policy.version, policy.models.loaded("optimizer"), policy.has_engine

    def main(cfg):
        import torch

        from ding_llm import middleware as mw

        torch.set_num_threads(1)
        barrier = mw.Barrier(2 - task.router.node_id, timeout=120)
        list(barrier(task.ctx))
        return language_model(cfg)

    import tiny

    learner, *collectors = Parallel.runner(3)(main, make_cfg("train.lr=1e-2"))
    metrics, rollouts = tiny.read_jsonl("run/metrics.jsonl"), tiny.read_jsonl("run/rollouts.jsonl")
    assert learner == (len(rollouts), 6, True, False)
    assert all(version > 0 and rest == [False, True] for _, version, *rest in collectors)
    assert len({row["group"] for row in rollouts}) * 4 == len(rollouts)
    assert sum(step["samples"] for step in metrics) == len(rollouts)
    assert all(step["reward"] is not None for step in metrics) and Path("run/model/config.json").exists()


def test_a_model_goes_by_layer_and_is_rounded_only_for_a_peer_that_just_samples(make_cfg):
    def main(cfg):
        from unittest import mock

        import ray
        import tiny
        import torch

        from ding_llm import middleware as mw
        from ding_llm.data import collate
        from ding_llm.distributed.channels import WEIGHTS
        from ding_llm.distributed.channels.weights import Weights
        from ding_llm.policies import LLMPolicy
        from ding_llm.rollout import engines

        torch.set_num_threads(1)
        mock.patch.object(engines, "pick_compute_dtype", return_value=torch.bfloat16).start()  # As on a GPU.
        put = mock.patch.object(ray, "put", wraps=ray.put).start()
        link, receives, results = task.router.link, task.router.node_id == 1, {}

        def meet(name):
            link.send(Channel(name), None)
            link.take(Channel(name), 120)

        for case in ("collector", "relay", "evaluator"):
            policy = LLMPolicy(cfg)
            exchanger = mw.PeriodicalModelExchanger(policy, "receive" if receives else "send", event_name=case)
            with task.start():
                task.add_role("collector" if receives else "learner")
                task.use(exchanger)
                if receives and case == "relay":
                    task.use(mw.PeriodicalModelExchanger(policy, "send", event_name="onward"))
                if case == "evaluator":
                    task.add_role("evaluator")
                with exchanger.around_run(task.ctx):
                    meet(f"{case}/asked")
                    put.reset_mock()
                    if not receives:
                        policy.forward(collate(tiny.experiences()))
                        list(exchanger(task.ctx))
                    objects = [list(call.args[0]) for call in put.call_args_list]
                    meet(f"{case}/sent")
                    if receives:
                        list(exchanger(task.ctx))
                    results[case] = policy.model.state_dict(), objects, policy.models.are_rounded
                    meet(f"{case}/loaded")
                    if case == "evaluator" and not receives:  # As if it had missed this run's request.
                        link.send(WEIGHTS._replace(name=f"weights/{case}"), Weights.of(policy, torch.bfloat16))
                    meet(f"{case}/sent again")
                    if case == "evaluator" and receives:
                        with mock.patch("ding_llm.middleware.exchangers._WAIT_TIMEOUT_S", 0.1):
                            list(exchanger(task.ctx))
                        assert not policy.models.are_rounded
                    meet(f"{case}/done")
        return results

    import torch

    from ding_llm.model.weight_stream import layer_names

    sender, receiver = Parallel.runner(2)(main, make_cfg("train.lr=1e-2"))
    for case, (expected, objects, _) in sender.items():
        assert list(map(sorted, objects)) == list(map(sorted, layer_names(expected)))
        if case == "collector":
            expected = {name: value.bfloat16().float() if value.ndim > 1 else value for name, value in expected.items()}
        received, _, are_rounded = receiver[case]
        torch.testing.assert_close(received, expected, rtol=0, atol=0)
        assert are_rounded == (case == "collector")


def test_barrier_and_periodical_exchanger():
    def main():
        import torch

        from ding_llm import middleware as mw

        model, sends, seen = torch.nn.Linear(1, 1, bias=False), task.router.node_id == 0, []
        torch.nn.init.zeros_(model.weight)

        def work(ctx):
            time.sleep(0.05 * sends)
            with open("order", "a") as file:
                file.write(str(ctx.total_step))
            model.weight.data += sends
            seen.append(model.weight.item())

        with task.start():
            task.use(mw.Barrier(int(sends), timeout=120))
            task.use(mw.PeriodicalModelExchanger(model, "send" if sends else "receive", period=2, stale_toleration=2))
            task.use(work)
            task.run(6)
        if sends:
            with task.start(), pytest.raises(TimeoutError, match="0 of 1 peers"):
                task.use(mw.Barrier(1, timeout=0.1)).run(1)
        return seen

    assert Parallel.runner(2)(main) == [[1, 2, 3, 4, 5, 6], [0, 1, 1, 3, 3, 5]]
    assert Path("order").read_text() == "001122334455"
