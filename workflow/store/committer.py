"""The process's committer, which writes the commits that its threads have ready in one transaction.

It has no thread of its own. A thread that finds nobody writing is the leader, and writes at once. Those that arrive
meanwhile queue up, and the first of them then leads and writes for all.

The threads of a shared commit wake one another in turn, and the last wakes the next leader. Woken all at once, they
would spend more CPU on competing for the interpreter lock than on their steps.
"""

import logging
import os
import threading
from itertools import pairwise

from django.db import connection

from workflow.errors import cause_of
from workflow.store.commits import Commit, WriteResult, write_commits
from workflow.store.pool import pool

MAX_COMMITS = 64
MAX_BYTES = 4 * 1024 * 1024  # of content; a larger commit gains nothing from sharing, and would delay the others
PATIENCE_SECONDS = 0.25  # after which a queued thread replaces the leader, which may be waiting for a lock
FOLLOWER_SECONDS = 5  # after which a follower goes on unwoken, in case the thread before it was interrupted

logger = logging.getLogger("vidima.engine")


class _Turn:
    def __init__(self, commit: Commit) -> None:
        self.commit = commit
        self.result: WriteResult | None = None
        self.is_tried = False  # by a leader
        self.next: _Turn | None = None  # in its shared commit
        self.asleep = threading.Lock()  # released to wake its thread
        self.asleep.acquire()


class Committer:
    def __init__(self) -> None:
        self._empty()
        os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        self._lock = threading.RLock()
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
        pool.release()
        # In a long queue, most threads wait for several shared commits although no leader is stuck.
        turn.asleep.acquire(timeout=PATIENCE_SECONDS * (1 + len(self._queue) // MAX_COMMITS) ** 2)
        if (followers := self._take_followers(turn)) is None:
            while not turn.is_tried:
                turn.asleep.acquire(timeout=FOLLOWER_SECONDS)
        elif followers:
            self._lead([turn, *followers])
        if turn.next:
            self._wake(turn.next)
        return turn.result

    def _take_followers(self, turn: _Turn) -> list[_Turn] | None:
        """Make the turn's thread the leader. None if another leader has taken its commit."""
        with self._lock:
            if turn not in self._queue:
                return None
            self._leader = turn.commit
            self._queue.remove(turn)
            followers, self._queue = self._queue[: MAX_COMMITS - 1], self._queue[MAX_COMMITS - 1 :]
            return followers

    def _lead(self, turns: list[_Turn]) -> None:
        for turn, following in pairwise(turns):
            turn.next = following
        try:
            _write_together(turns)
        finally:
            with self._lock:
                if self._leader is turns[0].commit:
                    self._leader = turns[-1].commit  # which hands over once it is woken
            for turn in turns:
                turn.is_tried = True

    def _wake(self, turn: _Turn) -> None:
        with self._lock:
            if turn.asleep.locked():
                turn.asleep.release()

    def _hand_over(self, commit: Commit) -> None:
        with self._lock:
            if self._leader is commit:
                self._leader = self._queue[0].commit if self._queue else None
                if self._queue:
                    self._wake(self._queue[0])


def _write_together(turns: list[_Turn]) -> None:
    turns = sorted(turns, key=lambda turn: turn.commit.state.thread.id.int)
    try:
        for turn, result in zip(turns, write_commits([turn.commit for turn in turns]), strict=True):
            turn.result = result
    except Exception as error:
        # Each thread now writes its own commit, so an error reaches just the thread that caused it.
        logger.info("A shared commit failed (%s); its threads commit separately.", cause_of(error))
        connection.close()


committer = Committer()
