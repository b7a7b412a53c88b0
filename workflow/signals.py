"""How higher apps learn of events. The sender of an event's signal is the event's kind."""

from django.dispatch import Signal

event_recorded = Signal()
"""Sent for each event of a thread, before its changeset is written.

Receivers get `event`, `thread` (a `ThreadRecord`, as it is after the whole change) and `changeset`. A receiver may
read the database, which does not hold the changeset yet, but must not write to it: the commit may be refused as stale.
It appends to `changeset.writes`, and the commit runs those statements in order, atomically with the rest.
"""

event_committed = Signal()
"""Sent with `event` and `thread` for each event of a thread, after the commit. A crash can skip it."""

installation_event_recorded = Signal()
"""Sent with `event` for each event of the installation's chain, inside the transaction that writes it."""

thread_erased = Signal()
"""Sent with `thread_id`, inside the erasure's transaction: a receiver that raises undoes the erasure."""
