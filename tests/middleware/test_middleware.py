import json
import re
import resource
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from transformers import AutoModelForCausalLM

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.buffer import AsyncQueue
from ding_llm.data import collate
from ding_llm.framework import Context, Middleware, OfflineRLContext, OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.storage import load_state, save_state


class Scripted:
    """A user's own policy, which returns what it is told to."""

    _device = "cpu"

    def __init__(self, output=None):
        self.output, self.seen, self.learn_mode = output, [], self

    def forward(self, data):
        self.seen.append(data)
        return self.output

    def state_dict(self):
        return {"batches": len(self.seen)}


def run(*steps, max_step=1, ctx=None):
    with task.start(ctx=ctx or OnlineRLContext()):
        for step in steps:
            task.use(step)
        task.run(max_step)
    return task.ctx


def feed(ctx):
    ctx.train_data = []
    if isinstance(ctx, OnlineRLContext):
        ctx.env_step += 10


def filled(*items):
    buffer = AsyncQueue()
    for item in items:
        buffer.push(item)
    return buffer


def board():
    events = EventAccumulator("run/tensorboard", {"histograms": 0}).Reload()  # 0 keeps all.
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}, events


def test_trainer_logs_the_counters_from_before_the_update(caplog):
    output = [{"total_loss": torch.tensor(1.0, requires_grad=True)}, {"total_loss": 0.5}]
    ctx = run(feed, mw.trainer(None, Scripted(output), log_freq=2), max_step=3)
    assert (ctx.train_iter, ctx.train_output) == (3, output)
    run(feed, mw.trainer(None, Scripted({"total_loss": 0.1234})), ctx=OfflineRLContext())
    assert caplog.messages == [
        "Training: Train Iter(0)\tEnv Step(10)\tLoss(0.750)",
        "Training: Train Iter(2)\tEnv Step(30)\tLoss(0.750)",
        "Training: Train Iter(0)\tLoss(0.123)",
    ]


def test_trainer_refuses_another_context_only_when_it_would_log():
    ctx = Context()
    ctx.train_data, ctx.train_iter = [], 1
    train = mw.trainer(None, Scripted({"total_loss": 1}), log_freq=2)
    train(ctx)
    with pytest.raises(TypeError, match="OnlineRLContext"):
        train(ctx)


@pytest.mark.parametrize(
    "make", [lambda policy: mw.trainer(None, policy), lambda policy: mw.multistep_trainer(policy, 1)]
)
def test_trainers_skip_missing_data_and_an_empty_output(make, caplog):
    policy, ctx = Scripted([]), OnlineRLContext()
    make(policy)(ctx)
    assert (policy.seen, ctx.train_iter) == ([], 0)
    ctx.train_data = []
    make(policy)(ctx)
    assert (policy.seen, ctx.train_output, caplog.messages) == ([[]], [], [])


def test_multistep_trainer_counts_every_update(caplog):
    ctx = run(feed, mw.multistep_trainer(Scripted([{"total_loss": 1}, {"total_loss": 2}]), log_freq=4), max_step=5)
    assert ctx.train_iter == 10
    assert caplog.messages == [
        "Training: Train Iter(4)\tEnv Step(30)\tLoss(1.500)",
        "Training: Train Iter(8)\tEnv Step(50)\tLoss(1.500)",
    ]


def test_multistep_trainer_moves_a_copy_to_the_device():
    ctx, seen = OnlineRLContext(train_data=collate(tiny.experiences())), []
    policy = SimpleNamespace(forward=lambda data: seen.append(data) or [])
    with pytest.raises(AttributeError, match="`_device` or `get_attribute`"):
        mw.multistep_trainer(policy)(ctx)
    policy.get_attribute = {"device": "meta"}.get
    mw.multistep_trainer(policy)(ctx)
    assert seen[0].tokens.is_meta and ctx.train_data.tokens.is_cpu


def fetched(*overrides, steps=None, state=None):
    fetcher, batches = mw.problem_fetcher(tiny.config(None, *overrides), tiny.rows(5)), []
    if state:
        fetcher.load_state_dict(state)
    run(fetcher, lambda ctx: batches.append([(each.index, each.draw) for each in ctx.problems]), max_step=steps)
    return batches, fetcher


def test_problem_fetcher_serves_every_problem_once_per_epoch():
    batches, fetcher = fetched("data.epochs=3")
    indices, draws = zip(*(each for batch in batches for each in batch), strict=True)
    assert [len(each) for each in batches] == [2] * 7 + [1] and fetcher.steps == 8 and draws == tuple(range(15))
    epochs = [indices[start : start + 5] for start in (0, 5, 10)]
    assert epochs[0] != epochs[1] != epochs[2] and all(sorted(each) == [0, 1, 2, 3, 4] for each in epochs)
    assert fetched("data.epochs=3", "seed=1")[0] != batches
    assert fetched("data.epochs=3", state=fetched(steps=3)[1].state_dict())[0] == batches[3:]
    assert fetched("data.shuffle=false", steps=3)[0][2] == [(4, 4), (0, 5)]


def test_offline_fetcher_keeps_short_batches_and_counts_samples():
    seen = []
    fetcher = mw.offline_data_fetcher({"train.rows_per_batch": 2}, range(5), lambda rows: {"x": rows})
    ctx = run(
        fetcher, lambda ctx: seen.append((ctx.train_epoch, ctx.train_data["x"])), max_step=7, ctx=OfflineRLContext()
    )
    assert [(epoch, len(rows)) for epoch, rows in seen] == [(0, 2), (0, 2), (0, 1), (1, 2), (1, 2), (1, 1), (2, 2)]
    assert sorted(row for _, rows in seen[3:6] for row in rows) == [0, 1, 2, 3, 4] and ctx.trained_env_step == 12


def test_groups_move_whole_and_a_shortage_loses_nothing(caplog):
    buffer, experiences = AsyncQueue(), tiny.experiences((1, 2, 3, 4, 5, 6), group_size=2)
    ctx = OnlineRLContext(trajectories=[experiences[index] for index in (0, 2, 4, 1, 3, 5)])
    mw.data_pusher(None, buffer)(ctx)
    fetch = mw.offpolicy_data_fetcher({"train.groups_per_batch": 2}, buffer, data_shortage_warning=True)
    fetch(ctx)
    assert ctx.trajectories is None and ctx.train_data.group.tolist() == [0, 0, 1, 1]
    fetch(ctx)
    fetch.on_finish(ctx)
    assert ctx.train_data is None and "too little data" in caplog.text and "1 groups were still" in caplog.text
    save_state(buffer.state_dict(), "state")
    restored = AsyncQueue()
    restored.load_state_dict(load_state("state"))
    mw.offpolicy_data_fetcher({}, restored)(ctx)
    assert torch.equal(ctx.train_data.advantages, collate(experiences[4:]).advantages)


def test_pusher_takes_episodes_and_other_items():
    buffer, item = AsyncQueue(capacity=1), SimpleNamespace(env_data_id=4)
    push, ctx = mw.data_pusher(None, buffer, group_by_env=True), OnlineRLContext(episodes=[item])
    push(ctx)
    with pytest.raises(RuntimeError, match="neither"):
        push(ctx)
    with pytest.raises(InputError, match="buffer is full"):
        buffer.push(item)
    (stored,) = buffer.sample(1)
    assert (stored.data, stored.meta) == (item, {"env": 4})


def test_fetcher_mixes_buffers_and_takes_from_none_if_one_is_short():
    cfg, ctx = {"train.groups_per_batch": 4}, OnlineRLContext()
    first, second = filled(*range(10)), filled("a")
    fetch = mw.offpolicy_data_fetcher(cfg, [(first, 0.75), (second, 0.3)])
    fetch(ctx)
    assert ctx.train_data == [0, 1, 2, "a"]
    fetch(ctx)
    assert ctx.train_data is None and first.count() == 7
    mw.offpolicy_data_fetcher(cfg, {"x": first, "y": filled(*"abcd")})(ctx)
    assert ctx.train_data == {"x": [3, 4, 5, 6], "y": list("abcd")}


def test_off_policy_learner_stops_when_the_data_does():
    policy, cfg = Scripted({"total_loss": 1}), {"train": {"groups_per_batch": 2, "batches_per_step": 2}}
    reverser = SimpleNamespace(estimate=list.reverse)
    ctx = run(mw.OffPolicyLearner(cfg, policy, filled(*range(7)), reverser), max_step=2)
    assert (policy.seen, ctx.train_iter, ctx.train_output) == ([[1, 0], [3, 2], [5, 4]], 3, [{"total_loss": 1}])


@pytest.mark.parametrize(("limits", "message"), [((20, 5), "env_step(30)"), ((None, 1), "train_iter(2)")])
def test_termination_is_strictly_above_the_limit(limits, message, caplog):
    run(feed, mw.trainer(None, Scripted([])), mw.termination_checker(*limits), max_step=None)
    assert caplog.messages == [f"Exceeded maximum number of {message}, program is terminated"]


def test_termination_skips_an_absent_counter():
    assert run(mw.termination_checker(max_env_step=-1), max_step=3, ctx=OfflineRLContext()).total_step == 2


def test_checkpoints_of_a_users_policy():
    policy = Scripted([])

    def evaluate(ctx):
        ctx.eval_value = [1, 3, 3, 2, 0][ctx.total_step]

    saver = mw.CkptSaver(policy, "run/checkpoints", train_freq=2)
    run(evaluate, saver, feed, mw.trainer(None, policy), mw.final_ctx_saver("run"), max_step=5)
    saved = {each.name: load_state(each)["batches"] for each in Path("run/checkpoints").iterdir()}
    assert saved == {"iteration_0": 0, "iteration_2": 2, "iteration_4": 4, "eval": 1, "final": 5}
    assert saver.state_dict() == {"last_saved": 4, "best": 3}
    counters = {"total_step": 4, "train_iter": 5, "last_eval_iter": -1, "env_step": 50, "env_episode": 0}
    assert json.loads(Path("run/result.json").read_text()) == {**counters, "eval_value": None, "version": 1}
    with pytest.raises(InputError, match="already holds a run"):
        mw.CkptSaver(policy, "run")


def test_saver_that_is_called_by_hand_still_saves_at_the_end():
    inside, outside, never = (mw.CkptSaver(Scripted(), name, save_finish=name != "c") for name in "abc")
    run(lambda ctx: inside(ctx), never, max_step=2)
    with task.start():
        task.finish = True
        outside(OnlineRLContext())
    assert [Path(name, "checkpoints/final").exists() for name in "abc"] == [True, True, False]


def test_evaluator_runs_once_per_train_iter_and_at_the_end(make_cfg, caplog):
    cfg, seen = make_cfg("eval.every=2", "eval.samples_per_prompt=3", "eval.max_problems=2"), []
    evaluator = mw.interaction_evaluator(cfg, LLMPolicy(cfg), tiny.rows(), reward=lambda answer: answer)

    def train(ctx):
        seen.append(ctx.eval_value)
        ctx.train_iter += ctx.total_step > 0

    ctx = run(evaluator, train, max_step=4)
    assert seen == [0.5, -torch.inf, -torch.inf, 0.5]
    assert [each for each in caplog.messages if "Evaluation" in each] == [
        f"Evaluation: Train Iter({n}) Env Step(0) Episode Return(0.500)" for n in (0, 2, 3)
    ]
    assert ctx.eval_output["episode_return"] == [0, 0, 0, 1, 1, 1] and len(ctx.eval_output["greedy"]) == 2
    assert (ctx.eval_value_min, ctx.eval_value_max, ctx.eval_value_std, ctx.last_eval_iter) == (0, 1, 0.5, 3)


def test_evaluator_stops_the_run_but_not_before_any_training(make_cfg):
    cfg = make_cfg("eval.every=1", "eval.stop_value=0")
    evaluator = mw.interaction_evaluator(cfg, LLMPolicy(cfg), tiny.rows(2))
    assert run(evaluator, feed, mw.trainer(None, Scripted([])), max_step=9).total_step == 1


def test_best_checkpoint_holds_the_weights_that_were_scored(make_cfg):
    cfg = make_cfg("train.lr=1e-2")
    policy = LLMPolicy(cfg)

    def falling(completions, trainer_state):
        return [-trainer_state.global_step] * len(completions)

    def batch(ctx):
        ctx.train_data = collate(tiny.experiences())

    evaluator = mw.interaction_evaluator(cfg, policy, tiny.rows(2), reward=falling)
    run(evaluator, batch, mw.trainer(cfg, policy), mw.CkptSaver(policy, "run"))
    start, best, final = (
        AutoModelForCausalLM.from_pretrained(path).lm_head.weight
        for path in (cfg.model.path, "run/checkpoints/eval", "run/model")
    )
    assert torch.equal(best, start) and not torch.equal(final, start)


def test_online_logger():
    with pytest.raises(RuntimeError, match="ding_init"):
        mw.online_logger()
    mw.ding_init({"out": "run"})
    output = {"total_loss": 0.5, "priority": 1.0, "[histogram]x": torch.arange(4), "note": "text"}
    policy = Scripted([{"total_loss": 9}, dict(output)])
    logger = mw.online_logger(train_show_freq=2)
    run(feed, logger, mw.trainer(None, policy), lambda ctx: setattr(ctx, "eval_value", ctx.total_step), max_step=3)
    scalars, events = board()
    assert scalars == {
        "basic/train_total_loss": [(10, 0.5), (30, 0.5)],
        "basic/eval_episode_return_mean": [(10, 0), (20, 1), (30, 2)],
    }
    assert [(each.step, each.histogram_value.sum) for each in events.Histograms("x")] == [(10, 6), (30, 6)]
    assert policy.output[1].keys() == output.keys()


@pytest.mark.parametrize("clock", [lambda run: 1e9, lambda run: 1e9 - run], ids=["stands still", "goes back"])
def test_tensorboard_reads_the_parts_of_a_run_in_their_order(clock, monkeypatch):
    """Each `task.run` has a file. Eleven are enough for a counter in their names to gain a digit."""
    mw.ding_init({"out": "run"})
    with task.start(ctx=OfflineRLContext()):
        task.use(feed).use(mw.trainer(None, Scripted({"total_loss": 2}))).use(mw.offline_logger(1))
        for each in range(11):
            monkeypatch.setattr("time.time", partial(clock, each))
            task.run(1)
    assert board()[0] == {"basic/train_total_loss-train_iter": [(step, 2) for step in range(1, 12)]}


def test_tensorboard_sees_a_step_at_once_and_after_the_files_of_torchs_writer(monkeypatch):
    def look(ctx):
        seen.append([step for step, _ in board()[0]["basic/train_total_loss-train_iter"]])

    mw.ding_init({"out": "run"})
    logger, seen = mw.offline_logger(1), []
    with SummaryWriter("run/tensorboard") as writer:
        writer.add_scalar("basic/train_total_loss-train_iter", 2, 0)
    monkeypatch.setattr("time.time", lambda: 1e9)
    run(look, feed, mw.trainer(None, Scripted({"total_loss": 2})), logger, max_step=3, ctx=OfflineRLContext())
    assert seen == [[0], [0, 1], [0, 1, 2]]


def test_an_event_file_never_takes_the_name_of_one_that_a_resume_removed(monkeypatch):
    """An open TensorBoard would not read it."""
    monkeypatch.setattr("time.time", lambda: 1e9)
    mw.ding_init({"out": "run"})
    logger, names = mw.offline_logger(1), set()
    start = logger.state_dict()
    for _ in range(2):
        logger.load_state_dict(start)
        run(feed, mw.trainer(None, Scripted({"total_loss": 2})), logger, ctx=OfflineRLContext())
        (file,) = Path("run/tensorboard").iterdir()
        names.add(file.name)
    assert len(names) == 2


def test_no_event_is_hidden_behind_one_that_was_cut_short():
    mw.ding_init({"out": "run"})
    policy = Scripted({"total_loss": 2, "[histogram]w": torch.linspace(-1, 1, 1000)})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with task.start(ctx=OfflineRLContext()):
        task.use(feed).use(mw.trainer(None, policy)).use(mw.offline_logger(1)).run(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(OSError, match="too large"):
                task.run(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        task.run(2)
    assert [step for step, _ in board()[0]["basic/train_total_loss-train_iter"]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("make", "ctx", "expected"),
    [
        (lambda: mw.online_logger(True, 1), OnlineRLContext(), {"-env_step": 10, "-train_iter": 1}),
        (lambda: mw.offline_logger(1), OfflineRLContext(), {"-train_iter": 1}),
    ],
)
def test_logger_axes(make, ctx, expected):
    mw.ding_init({"out": "run"})
    run(feed, mw.trainer(None, Scripted([{"total_loss": 2}])), make(), ctx=ctx)
    assert board()[0] == {f"basic/train_total_loss{suffix}": [(step, 2)] for suffix, step in expected.items()}


def test_jsonl_logger_writes_strict_json_and_never_joins_an_earlier_run():
    mw.ding_init({"out": "run"})
    updates = [{"total_loss": 1, "microbatches": 2, "odd": torch.nan}, {"total_loss": 2, "microbatches": 3}]
    run(feed, mw.trainer(None, Scripted(updates)), mw.jsonl_logger())
    (line,) = tiny.read_jsonl("run/metrics.jsonl")
    assert (line["step"], line["loss"], line["microbatches"], line["odd"], line["reward"]) == (1, 1.5, 5, None, None)
    with pytest.raises(InputError, match="already holds a run"):
        mw.jsonl_logger()


def test_timers_count_only_their_own_time(caplog, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(mw.timers, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def outer(ctx):
        clock.now += 0.001
        yield
        clock.now += 0.002

    def inner(ctx):
        clock.now += 0.01 * (ctx.total_step + 1)

    run(mw.epoch_timer(print_per=2, smooth_window=1), inner, max_step=3)
    assert caplog.messages == [
        "[Epoch Timer][Node: 0]: Cost: 10.00ms, Mean: 10.00ms",
        "[Epoch Timer][Node: 0]: Cost: 30.00ms, Mean: 25.00ms",
    ]
    timer = mw.StepTimer()
    with task.start():
        task.use(outer).use_wrapper(timer).use(inner).run(2)
    assert caplog.messages[-2:] == [
        "[Step Timer][Node: 0] inner: Cost: 20.00ms, Mean: 15.00ms",
        "[Step Timer][Node: 0] outer: Cost: 3.00ms, Mean: 3.00ms",
    ]
    assert list(timer.records["inner"]) == pytest.approx([0.01, 0.02])


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_reward_and_time_left(terminal, capsys, caplog, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    run(lambda ctx: ctx.info_for_logging.update(reward=0.25), mw.progress_bar(), max_step=2)
    shown = capsys.readouterr().err if terminal else caplog.text
    assert "2/2" in shown and "reward 0.250" in shown and re.search(r"\d\d:\d\d left", shown)


def test_standard_chain_in_the_wrong_order_is_refused(make_cfg):
    cfg = make_cfg()
    steps = [
        mw.problem_fetcher(cfg, tiny.rows()),
        mw.rollout_collector(cfg, LLMPolicy(cfg)),
        mw.advantage_estimator(cfg),
    ]
    with pytest.raises(InputError, match="Use reward_mapper first"):
        run(*steps, mw.reward_mapper(cfg))


def test_failed_last_evaluation_does_not_cost_the_last_save(make_cfg):
    cfg = make_cfg("max_failed_steps=1")

    def reward(completions, trainer_state):
        return [1 / (1 - trainer_state.global_step)] * len(completions)

    evaluator = mw.interaction_evaluator(cfg, LLMPolicy(cfg), tiny.rows(1), reward=reward)
    with pytest.raises(ZeroDivisionError):
        run(evaluator, feed, mw.trainer(None, Scripted([])), mw.CkptSaver(Scripted(), "run"))
    assert load_state("run/checkpoints/final") == {"batches": 0}


def test_pusher_accepts_a_declared_writer_of_episodes():
    class Episodes(Middleware):
        writes = ("episodes",)

        def __call__(self, ctx):
            ctx.episodes = [1]

    buffer = AsyncQueue()
    run(Episodes(), mw.data_pusher(None, buffer))
    assert buffer.count() == 1
