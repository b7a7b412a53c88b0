"""Django signals for code of your own."""

from django.dispatch import Signal

__all__ = ["thread_erased"]

# Sent with `thread_id`, inside the erasure's transaction: a receiver that raises undoes the erasure.
thread_erased = Signal()
