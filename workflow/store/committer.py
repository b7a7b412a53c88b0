"""The process's committer, which writes the commits that its threads have ready in one transaction.

It has no thread of its own. A thread that finds nobody writing is the leader, and writes at once. Those that arrive
meanwhile queue up, and the first of them then leads and writes for all.
"""

import logging
import os
import threading
from dataclasses import dataclass, field

from django.db import connection

from workflow.errors import cause_of
from workflow.store.commits import Commit, WriteResult, write_commits
from workflow.store.pool import pool

MAX_COMMITS = 64
MAX_BYTES = 4 * 1024 * 1024  # of content; a larger commit gains nothing from sharing, and would delay the others
PATIENCE_SECONDS = 0.25  # after which a queued thread replaces the leader, which may be waiting for a lock

logger = logging.getLogger("vidima.engine")


@dataclass(eq=False)
class _Turn:
    commit: Commit
    woken: threading.Event = field(default_factory=threading.Event)
    result: WriteResult | None = None


class Committer:
    def __init__(self) -> None:
        self._empty()
        os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._leader: Commit | None = None
        self._queue: list[_Turn] = []

    def write(self, commit: Commit) -> WriteResult:
        """Returns once the commit is durable, or refused. Call it outside any transaction."""
        size = sum(len(blob.body) for blob in commit.state.changeset.blobs)
        if not commit.can_be_shared or size > MAX_BYTES // MAX_COMMITS:
            return write_commits([commit])[0]
        with self._lock:
            if self._leader is None:
                self._leader, turn = commit, None
            else:
                self._queue.append(turn := _Turn(commit))
        try:
            if turn and (result := self._wait(turn)):
                return result
            # Alone, also after a shared commit has failed. If that was in fact committed, this one is stale.
            return write_commits([commit])[0]
        finally:
            self._hand_over(commit)

    def _wait(self, turn: _Turn) -> WriteResult | None:
        """Wait for a leader to write this commit, or lead. None if it is still to be written."""
        with pool.released():
            turn.woken.wait(PATIENCE_SECONDS)
            with self._lock:
                if leads := turn in self._queue:
                    self._leader = turn.commit
                    self._queue.remove(turn)
                    followers, self._queue = self._queue[: MAX_COMMITS - 1], self._queue[MAX_COMMITS - 1 :]
                    for follower in followers:
                        follower.woken.clear()
            if not leads:
                turn.woken.wait()
        if leads and followers:
            _write_together([turn, *followers])
        return turn.result

    def _hand_over(self, commit: Commit) -> None:
        with self._lock:
            if self._leader is commit:
                self._leader = self._queue[0].commit if self._queue else None
                if self._queue:
                    self._queue[0].woken.set()


def _write_together(turns: list[_Turn]) -> None:
    turns.sort(key=lambda turn: turn.commit.state.thread.id)
    try:
        for turn, result in zip(turns, write_commits([turn.commit for turn in turns]), strict=True):
            turn.result = result
    except Exception as error:
        # Each thread now writes its own commit, so an error reaches just the thread that caused it.
        logger.info("A shared commit failed (%s); its threads commit separately.", cause_of(error))
        connection.close()
    finally:
        for turn in turns:
            turn.woken.set()


committer = Committer()
