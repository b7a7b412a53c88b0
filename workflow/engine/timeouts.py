import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workflow.errors import TimedOut

REPEAT_SECONDS = 0.25


@contextmanager
def time_limit(seconds: float, *, unless: Callable[[], bool]) -> Iterator[None]:
    """Raise `TimedOut` in the block after `seconds`, and again until it ends, but never while `unless()` holds.

    Signals reach a process's main thread alone. Elsewhere the code runs on, and the heartbeat records the time-out.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        if armed and not unless():
            raise TimedOut

    armed = True
    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, REPEAT_SECONDS)
    try:
        yield
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
