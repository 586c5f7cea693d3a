import threading

import pytest

from ding_llm.framework import task


@pytest.fixture(autouse=True)
def _started(_isolated):
    task.start()


def test_delivery_is_ordered_and_once_fires_once():
    log = []
    task.on("e", lambda n, by: log.append(("on", n, by)))
    task.once("e", lambda n, by: log.append(("once", n, by)))
    for n in range(200):
        task.emit("e", n, by="me")
    task.sync()
    assert log == [("on", 0, "me"), ("once", 0, "me")] + [("on", n, "me") for n in range(1, 200)]


def test_emit_returns_at_once_and_events_are_not_kept():
    gate, log = threading.Event(), []
    task.on("slow", lambda: log.append(gate.wait(10)))
    task.emit("slow")
    task.emit("late", "missed")
    task.on("late", log.append)
    task.emit("late", "remote", only_remote=True)
    task.emit("late", "local", only_local=True)
    gate.set()
    task.sync()
    assert log == [True, "local"]


def test_off_removes_one_listener_or_a_glob():
    first, second = [], []
    for event in ("a.1", "a.2", "b"):
        task.on(event, first.append)
        task.on(event, second.append)
    task.off("a.*")
    task.off("b", first.append)
    for event in ("a.1", "a.2", "b"):
        task.emit(event, event)
    task.sync()
    assert (first, second) == ([], ["b"])


@pytest.mark.parametrize("by", ["emit", "sync", "stop"])
def test_listener_error_surfaces_and_spares_the_others(by):
    heard = threading.Event()
    task.on("e", lambda: 1 / 0)
    task.on("e", heard.set)
    task.emit("e")
    assert heard.wait(10)
    with pytest.raises(ZeroDivisionError):
        task.emit("other") if by == "emit" else getattr(task, by)()
    assert task.running == (by != "stop")


def test_wait_for_returns_the_next_emit():
    done = threading.Event()

    def emitter():
        while not done.wait(0.005):
            task.emit("e", 1, x=2)

    thread = threading.Thread(target=emitter)
    thread.start()
    try:
        assert task.wait_for("e", timeout=10) == ((1,), {"x": 2})
    finally:
        done.set()
        thread.join()


def test_wait_for_times_out_and_leaves_nothing_behind():
    assert task.wait_for("e", timeout=0.01) is None
    with pytest.raises(TimeoutError, match="'e'"):
        task.wait_for("e", timeout=0.01, ignore_timeout_exception=False)
    assert not task._events._waiters


def test_stop_releases_a_wait():
    stopper = threading.Timer(0.05, task.stop)
    stopper.start()
    with pytest.raises(RuntimeError, match=r"stopped|started"):
        task.wait_for("never")
    stopper.join()


def test_finish_event_ends_the_run():
    task.use(lambda ctx: ctx.total_step == 2 and (task.emit("finish", True), task.sync())).run(50)
    assert task.ctx.total_step == 2
