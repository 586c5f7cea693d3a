"""Stopping a thread whose code has hung or is no longer wanted."""

import threading
import time
from contextlib import suppress

from ding_llm._core.call_hook import raise_in_thread


class Stopped(BaseException):
    pass


def test_a_thread_that_is_starting_another_gets_the_exception_itself():
    def start_another(about_to, released):
        # An exception in the middle of a wait can also come out as an error about its lock.
        with suppress(Stopped, RuntimeError):
            about_to.release()
            sum(range(100_000))  # Keeps the GIL, so that the test's thread is in line for it before the new one.
            threading.Thread(target=int, daemon=True).start()
            while not released:
                time.sleep(0.001)

    for _ in range(300):
        about_to, released = threading.Lock(), []
        about_to.acquire()
        thread = threading.Thread(target=start_another, args=(about_to, released), daemon=True)
        thread.start()
        about_to.acquire()
        raise_in_thread(thread, Stopped)
        thread.join(10)
        has_hung = thread.is_alive()
        released.append(True)
        assert not has_hung
