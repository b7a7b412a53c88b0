"""Signals that tell higher apps of events, and deferred set-up. The sender of an event's signal is its kind."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

from django.dispatch import Signal

from workflow.machine.chain import EventRecord

_deferred: list[Callable[[], None]] = []
_lock = threading.Lock()


def defer(set_up: Callable[[], None]) -> None:
    """Call `set_up` before this process records an event, serves a request, or starts a worker or sweeper.

    An app's `ready` defers its receivers and periodic tasks, so that a command that only reads does not import them.
    """
    _deferred.append(set_up)


def run_deferred(**_: object) -> None:
    if not _deferred:
        return
    with _lock:
        # Each stays listed until it has returned: other threads wait for it, and after an error it is called again.
        while _deferred:
            _deferred[0]()
            del _deferred[0]


class _EventSignal(Signal):
    """Connects the deferred receivers before it sends, so that no event can miss one."""

    def send(self, sender: Any, **named: Any) -> list[tuple[Any, Any]]:
        run_deferred()
        return super().send(sender, **named)


class _ThreadEventSignal(_EventSignal):
    """Most events of a thread have no receiver, and cost nothing here."""

    def __init__(self) -> None:
        super().__init__(use_caching=True)
        self._kinds: set[str] = set()

    def connect(self, receiver: Callable[..., Any], sender: Any) -> None:  # type: ignore[override]
        self._kinds.add(sender)
        super().connect(receiver, sender)

    def with_receivers(self, events: Iterable[EventRecord]) -> list[EventRecord]:
        run_deferred()
        return [event for event in events if event.kind in self._kinds]


event_recorded = _ThreadEventSignal()
"""Sent for each event of a thread, before its changeset is written.

Receivers get `event`, `thread` (a `ThreadRecord`, as it is after the whole change) and `changeset`. A receiver may
read the database, which does not hold the changeset yet, but must not write to it: the commit may be refused as stale.
It appends to `changeset.writes`, and the commit runs those statements in order, atomically with the rest.
"""

event_committed = _ThreadEventSignal()
"""Sent with `event` and `thread` for each event of a thread, after the commit. A crash can skip it."""

installation_event_recorded = _EventSignal()
"""Sent with `event` for each event of the installation's chain, inside the transaction that writes it."""

thread_erased = _EventSignal()
"""Sent with `thread_id`, inside the erasure's transaction: a receiver that raises undoes the erasure."""
