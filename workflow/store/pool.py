"""A few database connections, which a worker's threads borrow for one operation at a time."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

from workflow.store.lending import Places, give_back_if_unused, usual_connection

SIZE = 6
IDLE_SECONDS = 5
LAST_IDLE_SECONDS = 600  # one connection stays, so that a lone step need not wait for a new one
LOCK_SECONDS = 0.25  # how long a borrower waits for a locked row, before it lets others use the connection


class Pool:
    def __init__(self) -> None:
        self._empty()
        os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        self._places = Places(SIZE)
        self._lock = threading.Lock()
        self._idle: list[tuple[Any, float]] = []  # with the time of their return, oldest first
        self._borrower = threading.local()  # `own` is the connection that a borrowed one stands in for

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Django's connection is one of the pool's in this block.

        The main thread keeps its own, since a process has just one such thread. So does a thread in a transaction.
        """
        if threading.current_thread() is threading.main_thread() or self.has_borrowed() or _in_transaction():
            yield
            return
        give_back_if_unused(connections[DEFAULT_DB_ALIAS])
        self._take()
        try:
            yield
        finally:
            self._give_back()

    @contextmanager
    def released(self) -> Iterator[None]:
        """Let others use the borrowed connection while this thread waits, outside any transaction."""
        if not self.has_borrowed():
            yield
            return
        self._give_back()
        try:
            yield
        finally:
            self._take(goes_first=True)  # it has queued once for this operation

    def close_idle(self, seconds: float | None = None) -> None:
        with self._lock:
            while self._idle:
                usual = IDLE_SECONDS if len(self._idle) > 1 else LAST_IDLE_SECONDS
                if time.monotonic() - self._idle[0][1] < (usual if seconds is None else seconds):
                    return
                self._idle.pop(0)[0].close()

    def has_borrowed(self) -> bool:
        return hasattr(self._borrower, "own")

    def _take(self, *, goes_first: bool = False) -> None:
        self._places.acquire(goes_first=goes_first)
        with self._lock:
            database = self._idle.pop()[0] if self._idle else None
        if database is None:
            database = usual_connection()
            database.inc_thread_sharing()
        self._borrower.own, connections[DEFAULT_DB_ALIAS] = connections[DEFAULT_DB_ALIAS], database

    def _give_back(self) -> None:
        database, connections[DEFAULT_DB_ALIAS] = connections[DEFAULT_DB_ALIAS], self._borrower.own
        del self._borrower.own
        with self._lock:
            self._idle.append((database, time.monotonic()))
        self._places.release()


def _in_transaction() -> bool:
    return connections[DEFAULT_DB_ALIAS].in_atomic_block


pool = Pool()
