"""A few database connections, which a process's threads borrow for one operation at a time."""

import os
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

from django.db import DEFAULT_DB_ALIAS, connections

from workflow.store.lending import Places, give_back_if_unused, usual_connection

SIZE = 6
IDLE_SECONDS = 60  # a new connection is costly, since the server must plan each statement again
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
        self.borrower = _Borrower()

    def borrowed(self) -> AbstractContextManager[None]:
        """Django's connection is one of the pool's in this block. It is taken when it is first used.

        The main thread keeps its own, since a process has just one such thread. So does a thread in a transaction.
        """
        own = connections[DEFAULT_DB_ALIAS]
        if self.borrower.loan or own.in_atomic_block or threading.current_thread() is threading.main_thread():
            return nullcontext()
        give_back_if_unused(own)
        return _Loan(self, own)

    def release(self) -> None:
        """Let others use the borrowed connection while this thread waits, outside any transaction."""
        if loan := self.borrower.loan:
            loan.give_back()

    def close_idle(self, seconds: float | None = None) -> None:
        with self._lock:
            while self._idle:
                usual = IDLE_SECONDS if len(self._idle) > 1 else LAST_IDLE_SECONDS
                if time.monotonic() - self._idle[0][1] < (usual if seconds is None else seconds):
                    return
                self._idle.pop(0)[0].close()

    def in_transaction(self) -> bool:
        """Like `database`, it saves looking up Django's connection, which is slow."""
        return (self.borrower.loan or connections[DEFAULT_DB_ALIAS]).in_atomic_block

    def database(self) -> Any:
        """The connection that Django's stands for in this thread."""
        return loan.taken() if (loan := self.borrower.loan) else connections[DEFAULT_DB_ALIAS]

    def has_borrowed(self) -> bool:
        return self.borrower.loan is not None

    def take(self, *, goes_first: bool) -> Any:
        self._places.acquire(goes_first=goes_first)
        with self._lock:
            if self._idle:
                return self._idle.pop()[0]
        database = usual_connection()
        database.inc_thread_sharing()
        return database

    def give_back(self, database: Any) -> None:
        with self._lock:
            self._idle.append((database, time.monotonic()))
        self._places.release()


class _Loan:
    """Stands in for a connection of the pool. A step whose commit another thread writes never takes one."""

    def __init__(self, pool: Pool, own: Any) -> None:
        vars(self).update(_pool=pool, _own=own, _database=None, _has_waited=False)

    def __enter__(self) -> None:
        self._pool.borrower.loan = self
        connections[DEFAULT_DB_ALIAS] = cast(Any, self)

    def __exit__(self, *_: object) -> None:
        connections[DEFAULT_DB_ALIAS], self._pool.borrower.loan = self._own, None
        self.give_back()

    @property
    def in_atomic_block(self) -> bool:
        return self._database is not None and self._database.in_atomic_block

    def __getattr__(self, name: str) -> Any:
        return getattr(self.taken(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.taken(), name, value)

    def give_back(self) -> None:
        if self._database:
            self._pool.give_back(self._database)
        vars(self).update(_database=None, _has_waited=True)

    def taken(self) -> Any:
        if self._database is None:
            vars(self)["_database"] = self._pool.take(goes_first=self._has_waited)
        return self._database


class _Borrower(threading.local):
    loan: _Loan | None = None


pool = Pool()
