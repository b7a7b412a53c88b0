"""The base model of an outbox: rows that the sweeper sends at least once. Mail and webhook messages use it.

A sender takes each `due` row, calls `claim`, sends the row, and then calls `finish` or `retry_later`. A claim is a
lease: if the sender crashes, the row becomes due again when the lease expires.
"""

from datetime import timedelta
from typing import Any, Self

from django.db import models

from workflow.store import clock

LEASE = timedelta(minutes=1)  # longer than one try can take


class OutboxRow(models.Model):
    tries = models.IntegerField(default=0)  # since it was last enqueued
    due_at = models.DateTimeField(null=True)  # the next try, or the end of the lease during one; null once finished

    class Meta:
        abstract = True

    @classmethod
    def due(cls) -> models.QuerySet[Self]:
        """The rows to send now, oldest first."""
        return cls._default_manager.filter(due_at__lte=clock.now()).order_by("due_at")

    def retry_delay(self) -> timedelta | None:
        """How long to wait after the try that has just failed, or None to give up."""
        raise NotImplementedError

    def claim(self) -> bool:
        """Lease the row for one try. Of the senders that have read the same row, exactly one succeeds."""
        unchanged = self._row().filter(due_at=self.due_at, tries=self.tries)
        self.tries, self.due_at = self.tries + 1, clock.now() + LEASE
        return bool(unchanged.update(tries=self.tries, due_at=self.due_at))

    def finish(self, **fields: Any) -> None:
        self._row().update(due_at=None, **fields)

    def retry_later(self, **if_given_up: Any) -> bool:
        """Schedule the next try, or give up, set the fields `if_given_up` and return False."""
        # A try that outlasted its lease must not undo the result of a later try.
        leased = self._row().filter(tries=self.tries, due_at__isnull=False)
        if (delay := self.retry_delay()) is None:
            leased.update(due_at=None, **if_given_up)
            return False
        leased.update(due_at=clock.now() + delay)
        return True

    def _row(self) -> models.QuerySet[Self]:
        return type(self)._default_manager.filter(pk=self.pk)


def delete_in_chunks(rows: models.QuerySet[Any], size: int = 500) -> None:
    """Prune an outbox in short transactions, so that writers do not wait long."""
    while ids := list(rows.values_list("pk", flat=True)[:size]):
        rows.model._default_manager.filter(pk__in=ids).delete()
