"""After a restore from backup, the database has forgotten every effect that ran since. This says so to each thread."""

from functools import partial

from django.db.models import Q

from workflow.engine.changing import change, installation_chain
from workflow.models import Thread
from workflow.rules import control
from workflow.rules.actors import Actor
from workflow.rules.words import LIVE, Cause, Status

RESTORED = "installation.restored"


def hold_effects(*, by: Actor) -> int:
    """Returns how many threads it marked. Safe to run again, as after an interruption."""
    # A failed thread may have been retried after the backup, and may be retried once more.
    may_be_retried = Q(status=Status.FAILED, erased_at=None) & ~Q(ending_cause=Cause.FAIL)
    thread_ids = list(Thread.objects.filter(Q(status__in=LIVE) | may_be_retried).values_list("id", flat=True))
    for thread_id in thread_ids:
        change(thread_id, partial(control.mark_restored, by=by))
    with installation_chain() as chain:
        chain.append(RESTORED, by, {"threads": len(thread_ids)})
    return len(thread_ids)
