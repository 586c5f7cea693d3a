import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass

import pytest

from ding_llm import InputError
from ding_llm.framework import (
    Context,
    Middleware,
    OfflineRLContext,
    OnlineRLContext,
    Parallel,
    Task,
    VoidMiddleware,
    task,
)

both_modes = pytest.mark.parametrize("async_mode", [False, True])


def plain(log, name, delay=0.0):
    def step(ctx):
        time.sleep(delay)
        log.append(name)

    step.__name__ = name
    return step


def halves(log, name, delay=0.0):
    def step(ctx):
        time.sleep(delay)
        log.append(f"{name}>")
        try:
            yield
        except GeneratorExit:
            log.append(f"{name} closed")
            raise
        log.append(f"<{name}")

    step.__name__ = name
    return step


def fail(ctx):
    raise KeyError("boom")


def run(*steps, max_step=1, **start):
    with task.start(**start):
        for step in steps:
            task.use(step)
        task.run(max_step)


def test_backward_halves_run_in_reverse_after_all_forward_halves():
    log = []
    run(halves(log, "a"), plain(log, "b"), halves(log, "c"), max_step=2)
    assert log == ["a>", "b", "c>", "<c", "<a"] * 2
    assert (task.ctx.total_step, task.finish, task.running) == (1, True, False)


def test_generator_that_returns_early_has_no_backward_half():
    log = []

    def early(ctx):
        if ctx.total_step == 0:
            return
        yield
        log.append(ctx.total_step)

    run(early, max_step=2)
    assert log == [1]


def test_finish_never_cuts_an_iteration_short():
    log = []
    run(halves(log, "a"), lambda ctx: setattr(task, "finish", True), plain(log, "b"), max_step=None)
    assert log == ["a>", "b", "<a"]


def test_second_run_carries_on():
    seen = []
    with task.start():
        task.use(lambda ctx: seen.append(ctx.total_step))
        task.run(2)
        task.run(2)
    assert seen == [0, 1, 2, 3]


def test_start_resets_everything_and_an_empty_run_returns():
    log = []
    task.start().use(plain(log, "old")).use_wrapper(lambda fn: fail)
    task.add_role("learner")
    task.on("event", log.append)
    with task.start():
        task.emit("event", 1)
        task.run()
        assert (task.roles, task.finish) == (set(), True)
        task.use(plain(log, "new")).run(1)
    assert log == ["new"]


@pytest.mark.parametrize(
    "call",
    [
        Task.run,
        Task.backward,
        Task.renew,
        lambda t: t.forward(print),
        lambda t: t.emit("e"),
        lambda t: t.wait_for("e"),
    ],
)
def test_refuses_when_not_running(call):
    fresh = Task()
    assert fresh.running is False
    with pytest.raises(RuntimeError, match="started"):
        call(fresh)


def test_use_skips_void_and_refuses_what_cannot_run():
    async def coroutine(ctx):
        pass

    with task.start():
        task.use(task.void()).run()
        with pytest.raises(TypeError, match="callable"):
            task.use(3)
        with pytest.raises(TypeError, match=r"use Middleware\(\.\.\.\)"):
            task.use(Middleware)
        with pytest.raises(TypeError, match="async def"):
            task.use(coroutine).run(1)


@both_modes
def test_manual_loop(async_mode):
    log = []
    with task.start(async_mode=async_mode):
        for _ in range(2):
            task.forward(halves(log, "a", 0.02))
            task.backward().sync().renew()
        assert (log, task.ctx.total_step) == (["a>", "<a"] * 2, 2)


def test_backward_runs_only_the_stack_it_is_given():
    log = []
    with task.start():
        task.forward(halves(log, "a"))
        half = task.forward(halves(log, "b"))
        assert task.forward(plain(log, "c")) is None
        task.backward([])
        task.backward({"b": half})
        assert log == ["a>", "b>", "c", "<b"]
        task.backward()
    assert log[4:] == ["<a"]


def test_second_yield_is_an_error():
    def twice(ctx):
        yield
        yield

    with pytest.raises(RuntimeError, match="twice yields twice"):
        run(twice)


@both_modes
def test_error_closes_suspended_middleware_last_first(async_mode):
    log = []
    with task.start(async_mode=async_mode):
        task.use(halves(log, "a"), lock=True).use(task.serial(halves(log, "b"), halves(log, "c")), lock=True)
        task.use(fail, lock=True)
        with pytest.raises(KeyError):
            task.run(3)
        assert log == ["a>", "b>", "c>", "c closed", "b closed", "a closed"]
        assert task.ctx.total_step == 0


@both_modes
@pytest.mark.parametrize(
    ("when", "expected"),
    [
        ("forward", ["child>", "parent>", "<child", "<parent"]),
        ("backward", ["child>", "parent>", "<parent", "<child"]),
        ("never", ["child>", "parent>", "<parent", "<child"]),
    ],
)
def test_wrap_nests(async_mode, when, expected):
    log = []
    with task.start(async_mode=async_mode):
        child = task.wrap(halves(log, "child"), lock=True)

        def parent(ctx):
            back = child(ctx)
            log.append("parent>")
            if when == "forward":
                back()
            yield
            log.append("<parent")
            if when == "backward":
                back()

        task.use(parent, lock=True).run(1)
    assert log == expected


def test_wrap_keeps_names_and_back_of_a_plain_function_does_nothing():
    class Counter:
        def __call__(self, ctx):
            ctx.count = 1

    with task.start():
        assert task.wrap(fail).__name__ == "fail"
        wrapped = task.wrap(Counter())
        wrapped(task.ctx)()
        assert (wrapped.__name__, task.ctx.count) == ("Counter", 1)
        assert task.serial(fail, wrapped).__name__ == "serial<fail,Counter>"
        assert task.parallel(fail, wrapped).__name__ == "parallel<fail,Counter>"


@pytest.mark.parametrize("wrapper_first", [True, False])
def test_wrapper_has_the_same_effect_in_either_order(wrapper_first):
    log = []

    def wrapper(fn):
        def wrapped(ctx):
            log.append("(")
            yield from fn(ctx)
            log.append(")")

        return wrapped

    with task.start():
        calls = [lambda: task.use_wrapper(wrapper), lambda: task.use(halves(log, "a"))]
        for call in calls if wrapper_first else reversed(calls):
            call()
        task.run(1)
    assert log == ["(", "a>", "<a", ")"]


@both_modes
def test_parallel_overlaps_joins_and_runs_only_its_own_halves(async_mode):
    log, meeting = [], threading.Barrier(2, timeout=10)

    def member(name, delay):
        def step(ctx):
            meeting.wait()
            yield from halves(log, name, delay)(ctx)

        return step

    with task.start(async_mode=async_mode, n_async_workers=1 + async_mode):
        task.use(halves(log, "begin"), lock=True)
        task.use(task.parallel(member("slow", 0.1), member("fast", 0)), lock=True)
        task.use(plain(log, "end")).run(1)
    assert log == ["begin>", "fast>", "slow>", "end", "<fast", "<slow", "<begin"]


def test_async_forward_halves_overlap_but_backward_halves_keep_the_order_of_use():
    log, fast_done = [], threading.Event()

    def slow(ctx):
        assert fast_done.wait(10)
        yield from halves(log, "slow")(ctx)

    def fast(ctx):
        log.append("fast>")
        fast_done.set()
        yield
        log.append("<fast")

    run(slow, fast, async_mode=True)
    assert log == ["fast>", "slow>", "<fast", "<slow"]


@pytest.mark.parametrize("how", ["serial", "task lock", "own lock"])
def test_async_order_can_be_forced(how):
    log = []
    slow, fast = plain(log, "slow", 0.02), plain(log, "fast")
    with task.start(async_mode=True):
        if how == "serial":
            task.use(task.serial(slow, fast))
        else:
            lock = how == "task lock" or threading.Lock()
            task.use(slow, lock=lock).use(fast, lock=lock)
        task.run(5)
    assert log == ["slow", "fast"] * 5


def test_lock_is_held_during_each_half_only():
    lock, held = threading.Lock(), []

    def locked(ctx):
        held.append(lock.locked())
        yield
        held.append(lock.locked())

    with task.start():
        task.use(locked, lock=lock).use(lambda ctx: held.append(lock.locked())).run(1)
    assert held == [True, False, True]


@pytest.mark.parametrize("delays", [(0, 0.05), (0.05, 0)])
@pytest.mark.parametrize("grouped", [False, True])
def test_error_releases_a_wait(delays, grouped):
    def waiter(ctx):
        time.sleep(delays[0])
        task.wait_for("never")

    def failing(ctx):
        time.sleep(delays[1])
        fail(ctx)

    with pytest.raises(KeyError), task.start(async_mode=not grouped):
        for step in [task.parallel(waiter, failing)] if grouped else [waiter, failing]:
            task.use(step)
        task.run(2)
    assert task.ctx.total_step == 0


def test_async_executor():
    log = []
    with task.start(), pytest.raises(RuntimeError, match="pool"):
        task.async_executor(print)
    with task.start(async_mode=True):
        task.async_executor(plain(log, "work", 0.02), None)
        task.sync()
        assert log == ["work"]
        task.async_executor(task.sync)
        with pytest.raises(RuntimeError, match="wait for itself"):
            task.sync()


class Hooked(Middleware):
    def __init__(self, log):
        self.log = log

    def __call__(self, ctx):
        pass

    def on_finish(self, ctx):
        self.log.append(("finish", ctx.total_step))

    def close(self):
        self.log.append("close")


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        (lambda ctx: None, [("finish", 2), "close"]),
        (lambda ctx: setattr(task, "finish", ctx.total_step == 1), [("finish", 1), "close"]),
        (fail, ["close"]),
    ],
)
def test_final_actions_run_once_on_every_normal_end(ending, expected):
    log = []
    with pytest.raises(KeyError) if ending is fail else nullcontext(), task.start():
        task.use(task.serial(task.wrap(Hooked(log)))).use(ending).run(3)
    assert log == expected


def test_backward_half_sees_finish_in_the_last_iteration():
    seen = []

    def watcher(ctx):
        yield
        seen.append(task.finish)

    run(watcher, max_step=2)
    assert seen == [False, True]


class Source(Middleware):
    writes = ("value",)

    def __call__(self, ctx):
        time.sleep(0.02)
        ctx.value = 1


class Sink(Middleware):
    reads, writes = ("value",), ()

    def __call__(self, ctx):
        ctx.result = ctx.value + 1


def test_chain_that_cannot_work_is_refused_in_words():
    with pytest.raises(InputError, match=r"Sink reads ctx\.value, which Source writes only after it"):
        run(Sink(), Source())
    with pytest.raises(InputError, match="no middleware writes it"):
        run(Sink())


@both_modes
def test_declared_middleware_keep_their_order(async_mode):
    run(Source(), Sink(), async_mode=async_mode)
    assert task.ctx.result == 2


def test_undeclared_function_or_the_context_may_supply_a_field():
    run(lambda ctx: setattr(ctx, "value", 2), Sink())
    assert task.ctx.result == 3
    ctx = Context()
    ctx.value = 4
    run(Sink(), ctx=ctx)
    assert ctx.result == 5


def test_roles_labels_and_gating(monkeypatch):
    class Learner(Source):
        roles = (task.role.LEARNER,)

    assert task.router is Parallel() and not task.router.is_active
    with task.start(async_mode=True, labels={"gpu.0"}):
        assert task.labels == {"gpu.0", "async", "standalone"}
        assert task.match_labels("gpu.*") and task.match_labels(["x", "a?ync"]) and not task.match_labels("gpu")
        assert task.has_role(task.role.LEARNER)
        task.add_role(task.role.COLLECTOR)
        assert task.has_role("collector") and not task.has_role(task.role.LEARNER)
        assert isinstance(Learner(), Learner)
    for name, value in {"is_active": True, "node_id": 3, "labels": {"big"}}.items():
        monkeypatch.setattr(task.router, name, value)
    with task.start():
        assert task.labels == {"distributed", "node.3", "big"}
        assert isinstance(Learner(), Learner)
        task.add_role("collector")
        assert isinstance(Learner(), VoidMiddleware)


def test_renew_carries_over_only_what_is_kept_and_for_good():
    ctx = OnlineRLContext(env_step=5, train_iter=2, train_data=[1], eval_value=1.0, last_eval_value=1.0)
    ctx.mine, ctx.other = [], 1
    ctx.keep("mine", "absent")
    later = ctx.renew().renew()
    assert later.mine is ctx.mine
    assert not later.has_attr("other") and not later.has_attr("absent")
    assert later == OnlineRLContext(total_step=2, env_step=5, train_iter=2, last_eval_value=1.0)
    assert OfflineRLContext(train_epoch=3, trained_env_step=9).renew() == OfflineRLContext(
        total_step=1, train_epoch=3, trained_env_step=9
    )


def test_subclass_keeps_in_post_init():
    @dataclass
    class Mine(Context):
        score: int = 0

        def __post_init__(self):
            self.keep("score")

    assert Mine(score=3).renew() == Mine(total_step=1, score=3)


def test_replace_swaps_one_middleware_in_its_place():
    log = []
    first, second = plain(log, "twin"), plain(log, "twin")
    with task.start():
        task.use(plain([], "a")).use(first).use(second)
        for name, count in {"twin": 2, "absent": 0}.items():
            with pytest.raises(InputError, match=f"one {name} in the chain, and found {count} among: a, twin, twin"):
                task.replace(plain(log, name))
        task.replace(plain(log, "a")).replace(plain(log, "b"), old=first).run(1)
        assert log == ["a", "b", "twin"]
        task.use(lambda ctx: task.replace(first))
        with pytest.raises(RuntimeError, match="between two runs"):
            task.run(1)
