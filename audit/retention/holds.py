"""Legal holds. A held thread goes on working, and is neither erased nor expired."""

from uuid import UUID

from audit.kinds import AuditKind
from audit.models import Hold
from audit.signed_events import Signer, append_signed
from audit.threads import living_thread
from workflow.engine.changing import change
from workflow.errors import Refused
from workflow.models import Event
from workflow.rules.remarks import checked_remark
from workflow.rules.run import Run


def is_held(thread_id: UUID) -> bool:
    """By its events, which unlike its row cannot simply be deleted."""
    return placing_of(thread_id) is not None


def placing_of(thread_id: UUID) -> int | None:
    """The seq of the event that placed the hold which is in force."""
    about_holds = Event.objects.filter(chain=thread_id, kind__in=[AuditKind.HOLD_PLACED, AuditKind.HOLD_RELEASED])
    last = about_holds.order_by("seq").last()
    return last.seq if last and last.kind == AuditKind.HOLD_PLACED else None


def place_hold(thread_id: UUID | str, signer: Signer, *, reason: str) -> None:
    reason = checked_remark(reason, needed_for="A legal hold")

    def place(run: Run) -> None:
        if is_held(run.thread.id):
            raise Refused("This thread is already on hold.")
        reason_ref = run.journal.keep(reason)
        append_signed(run.journal, AuditKind.HOLD_PLACED, "hold", signer, reason_ref=reason_ref)
        Hold.objects.create(thread_id=run.thread.id, by_name=signer.by.name, reason_ref=reason_ref, since=run.now)

    change(living_thread(thread_id).id, place)


def release_hold(thread_id: UUID | str, signer: Signer, *, reason: str, seen: str = "") -> None:
    """`seen` is the `placing_of` the hold that the admin was looking at."""
    reason = checked_remark(reason, needed_for="Releasing a hold")

    def release(run: Run) -> None:
        if not is_held(run.thread.id):
            raise Refused("This thread is not on hold.")
        if seen and seen != str(placing_of(run.thread.id)):
            raise Refused("Another hold has been placed since you opened this page. Read its reason on the record.")
        append_signed(run.journal, AuditKind.HOLD_RELEASED, "release", signer, reason_ref=run.journal.keep(reason))
        Hold.objects.filter(thread_id=run.thread.id).delete()

    change(living_thread(thread_id).id, release)
