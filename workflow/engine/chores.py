"""Work that apps ask the sweeper to do from time to time, such as sealing the log or sending mail."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple

from django.db import connection

from workflow.disk import cause_of

logger = logging.getLogger("vidima.engine")


class Chore(NamedTuple):
    work: Callable[[], object]
    every_seconds: float


_chores: list[Chore] = []


def add_chore(work: Callable[[], object], *, every_seconds: float) -> None:
    """Call from an app's `ready`. Several sweepers may run the same chore at the same moment."""
    _chores.append(Chore(work, every_seconds))


def start_chores(stop: threading.Event) -> list[threading.Thread]:
    """A thread for each, so that a slow mail server holds up neither the sweeper nor another chore."""
    threads = [threading.Thread(target=_repeat, args=(chore, stop), daemon=True) for chore in _chores]
    for thread in threads:
        thread.start()
    return threads


def _repeat(chore: Chore, stop: threading.Event) -> None:
    while not stop.wait(chore.every_seconds):
        try:
            chore.work()
        except Exception as error:
            logger.error("%s failed (%s), and will run again.", chore.work.__qualname__, cause_of(error))
            connection.close()
    connection.close()
