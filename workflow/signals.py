from django.dispatch import Signal

event_recorded = Signal()
"""Sent for each event, inside the transaction that writes it, while its thread is locked.

The sender is the event's `Kind`. Receivers get `event`, an `EventRecord`, and `thread`, a `ThreadRecord` as it stands
after the whole change (None for the installation's own chain). Always connect with a sender: a change that nobody
listens to is written by a quicker path.
"""
