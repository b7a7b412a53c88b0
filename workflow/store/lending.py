"""The database connections of nodes' own queries, in a process that hundreds of nodes share.

Django opens a connection for each thread and keeps it. Here a thread borrows one of a few for each query or
transaction. It keeps the connection once it has used the session's state, such as an advisory lock.
"""

import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections

SIZE = 6  # for each database
IDLE_SECONDS = 2
_USES_SESSION = re.compile(
    r"^\s*(SET\s+(?!LOCAL|TRANSACTION|CONSTRAINTS)|CREATE\s+TEMP|LISTEN|PREPARE|LOCK\s+TABLES)"
    r"|\b(pg_(try_)?advisory_lock(_shared)?|set_config|get_lock)\s*\(",
    re.IGNORECASE,
)

_lenders: list["_Lender"] = []


def lend_connections() -> None:
    """Call before any thread has a connection. SQLite, and a database with Django's own pool, need no lending."""
    classes = {alias: _class_for(usual_connection(alias)) for alias in connections}
    handler: Any = connections
    handler.create_connection = lambda alias: classes[alias](connections.settings[alias], alias)


def usual_connection(alias: str = DEFAULT_DB_ALIAS) -> Any:
    """For the engine, which must not wait for a connection that a node has. It connects when it is first used."""
    return type(connections).create_connection(connections, alias)


def give_back_if_unused(database: Any) -> None:
    """For a node that has run the engine's statements, as `vidima.start` does. Their cursors are never closed."""
    if isinstance(database, _Borrower) and database.connection is not None:
        database.give_back_if_unused()


def _class_for(usual: Any) -> Any:
    if usual.vendor == "sqlite" or usual.settings_dict["OPTIONS"].get("pool"):
        return type(usual)
    _lenders.append(lender := _Lender())
    return type("DatabaseWrapper", (_Borrower, type(usual)), {"lender": lender})


def close_idle() -> None:
    for lender in _lenders:
        lender.close_idle()


class Places:
    """A semaphore that serves its waiters in order. With `threading.Semaphore`, newcomers can pass one for ever."""

    def __init__(self, size: int) -> None:
        self._free, self._lock = size, threading.Lock()
        self._waiters: deque[threading.Lock] = deque()

    def acquire(self, *, goes_first: bool = False) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Lock()
            turn.acquire()
            self._waiters.insert(0 if goes_first else len(self._waiters), turn)
        try:
            turn.acquire()
        except BaseException:  # its node has timed out
            with self._lock:
                if was_waiting := turn in self._waiters:
                    self._waiters.remove(turn)
            if not was_waiting:
                self.release()
            raise

    def release(self) -> None:
        with self._lock:
            if self._waiters:
                self._waiters.popleft().release()
            else:
                self._free += 1


class _Lender:
    def __init__(self) -> None:
        self._places = Places(SIZE)
        self._lock = threading.Lock()
        self._idle: list[tuple[Any, float]] = []  # with the time of their return, oldest first

    def take(self, connect: Callable[[], Any]) -> Any:
        self._places.acquire()
        try:
            with self._lock:
                if self._idle:
                    return self._idle.pop()[0]
            return connect()
        except BaseException:
            self._places.release()
            raise

    def give_back(self, connection: Any, *, is_clean: bool) -> None:
        try:
            if is_clean:
                with self._lock:
                    self._idle.append((connection, time.monotonic()))
            else:
                connection.close()
        finally:
            self._places.release()

    def close_idle(self) -> None:
        with self._lock:
            while self._idle and self._idle[0][1] <= time.monotonic() - IDLE_SECONDS:
                self._idle.pop(0)[0].close()


class _Borrower:
    """Mixed into a Django `DatabaseWrapper`."""

    lender: _Lender
    connection: Any
    autocommit: bool
    in_atomic_block: bool
    errors_occurred: bool

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._open_cursors = 0
        self._has_place = self._uses_session = self._is_connecting = False
        self.execute_wrappers.append(self._note_session)  # type: ignore[attr-defined]

    def __del__(self) -> None:
        self._close()  # a thread that a node started ends without closing its connections

    def connect(self) -> None:
        self._is_connecting = True
        try:
            super().connect()  # type: ignore[misc]
        finally:
            self._is_connecting = False

    def get_new_connection(self, parameters: Any) -> Any:
        connect = super().get_new_connection  # type: ignore[misc]
        connection = self.lender.take(lambda: connect(parameters))
        self._has_place, self._uses_session = True, False
        return connection

    def _close(self) -> None:
        if self._has_place:
            self._has_place = False
            is_used = self.errors_occurred or self._uses_session or self._open_cursors or not self.autocommit
            self.lender.give_back(self.connection, is_clean=not is_used)

    def _prepare_cursor(self, cursor: Any) -> Any:
        wrapper = super()._prepare_cursor(cursor)  # type: ignore[misc]

        def close() -> None:
            del wrapper.close  # so that a second call counts for nothing
            try:
                cursor.close()
            finally:
                self._open_cursors -= 1
                self.give_back_if_unused()

        wrapper.close = close
        self._open_cursors += 1
        return wrapper

    def set_autocommit(self, *arguments: Any, **options: Any) -> None:
        super().set_autocommit(*arguments, **options)  # type: ignore[misc]
        self.give_back_if_unused()

    def _note_session(self, execute: Callable[..., Any], sql: Any, *rest: Any) -> Any:
        self._uses_session |= not self._is_connecting and bool(_USES_SESSION.search(str(sql)))
        return execute(sql, *rest)

    def give_back_if_unused(self) -> None:
        is_needed = self._open_cursors or self._uses_session or self._is_connecting or self.in_atomic_block
        if self.autocommit and not is_needed:
            self.close()  # type: ignore[attr-defined]
