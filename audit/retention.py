"""Retention periods, legal holds, erasure of a thread's content, and expiry of its metadata.

Periods and holds are read from signed events, not from rows, so an UPDATE cannot shorten or release one.
"""

import logging
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from enum import StrEnum
from types import EllipsisType
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import Exists, OuterRef, Q, QuerySet

from audit.enums import AuditKind
from audit.events import SCHEDULE, Signer, append_signed
from audit.index.update import erase_fact_tags
from audit.integrity.database import verify_thread
from audit.log.sealer import seal
from audit.models import EvalCase, EvalResult, Hold, Leaf, Tombstone, Unindexed
from audit.scrub import schedule_scrub, scrub
from audit.search.index import remove_threads
from audit.verifier.history import STATEMENT_TYPES, statement_in
from review import learning
from review.models import Decision, ReviewRequest
from workflow.batches.rows import erase_cells
from workflow.errors import Refused, Unverified
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import ENDED, LIVE, Cause, Kind, Status, checked_comment
from workflow.machine.state import ThreadRecord, ThreadState
from workflow.models import Definition, Event, Snapshot, TextChunk, Thread
from workflow.models.threads import MAY_GO_ON
from workflow.serializers import get_thread
from workflow.signals import thread_erased
from workflow.signing.envelopes import payload_of, signer_of
from workflow.signing.keys import keyring, message_digest
from workflow.store import blobs, clock
from workflow.store.blobs import ContentSize, content_of
from workflow.store.call_tree import ancestors, descendants
from workflow.store.families import forks_of, taken_over
from workflow.store.queries import load_state, thread_uuid
from workflow.store.transaction import bounded_transaction, change, change_state, installation_chain, lock_free_threads
from workflow.teams import unscoped
from workflow.workspaces import remove_workspace

logger = logging.getLogger("vidima.audit")

MAX_DAYS = 36_500
THREADS_PER_QUERY = 500


class Periods(NamedTuple):
    """In days after a thread ends. None means no limit."""

    content_days: int | None
    metadata_days: int | None
    set_by: str
    set_at: datetime


def set_periods(
    flow: str,
    signer: Signer,
    *,
    content_days: int | EllipsisType | None = ...,
    metadata_days: int | EllipsisType | None = ...,
) -> Periods:
    """A period that is omitted keeps its current value."""
    if not Definition.objects.filter(flow=flow).exists():
        raise Refused(f"There is no flow called {flow!r}.")
    with installation_chain() as chain:
        was = periods_by_flow().get(flow) if ... in (content_days, metadata_days) else None
        if isinstance(content_days, EllipsisType):
            content_days = was.content_days if was else None
        if isinstance(metadata_days, EllipsisType):
            metadata_days = was.metadata_days if was else None
        if any(days is not None and not 0 <= days <= MAX_DAYS for days in (content_days, metadata_days)):
            raise Refused(f"A period is from 0 to {MAX_DAYS:,} days.")
        if content_days is not None and metadata_days is not None and metadata_days < content_days:
            raise Refused("Content cannot be kept for longer than metadata.")
        claims = {"flow": flow, "content_days": content_days, "metadata_days": metadata_days}
        append_signed(chain, AuditKind.RETENTION_SET, "retention", signer, **claims)
    return Periods(content_days, metadata_days, signer.by.name, chain.now)


def periods_by_flow() -> dict[str, Periods]:
    events = Event.objects.filter(chain=INSTALLATION)
    newest = {row.data["flow"]: row.record() for row in events.filter(kind=AuditKind.RETENTION_SET).order_by("seq")}
    periods = {}
    for flow, event in sorted(newest.items()):
        before = Event._base_manager.filter(chain=INSTALLATION, seq=event.seq - 1)  # it may be another team's
        previous = before.values_list("hash", flat=True).first() or ""
        try:
            statement_in(event, previous, keyring().trusted)
        except Unverified as fault:
            raise Refused(f"The retention periods of {flow} cannot be trusted: {fault}.") from fault
        periods[flow] = Periods(event.data["content_days"], event.data["metadata_days"], event.actor_name, event.at)
    return periods


def periods_of_all_flows() -> dict[str, Periods | None]:
    periods = periods_by_flow()
    flows = Definition.objects.order_by("flow").values_list("flow", flat=True).distinct()
    return {flow: periods.get(flow) for flow in flows}


def unexpired_thread(thread_id: UUID | str) -> Thread:
    """Get the thread. The refusal says whether it has expired or never existed."""
    if Tombstone.objects.filter(chain=thread_uuid(thread_id)).exists():
        raise Refused(f"Thread {thread_id} has expired. All that is left of it is its tombstone.")
    return get_thread(thread_id)


def is_held(thread_id: UUID) -> bool:
    """Read from the events, because the `Hold` row could have been deleted."""
    return hold_seq(thread_id) is not None


def hold_seq(thread_id: UUID) -> int | None:
    """The seq of the event that placed the current hold, or None."""
    about_holds = Event.objects.filter(chain=thread_id, kind__in=[AuditKind.HOLD_PLACED, AuditKind.HOLD_RELEASED])
    last = about_holds.order_by("seq").last()
    return last.seq if last and last.kind == AuditKind.HOLD_PLACED else None


def place_hold(thread_id: UUID | str, signer: Signer, *, reason: str) -> None:
    reason = checked_comment(reason, needed_for="A legal hold")

    def place(state: ThreadState) -> None:
        if is_held(state.thread.id):
            raise Refused("This thread is already on hold.")
        reason_ref = state.changeset.put_blob(reason)
        append_signed(state.changeset, AuditKind.HOLD_PLACED, "hold", signer, reason_ref=reason_ref)
        Hold.objects.create(thread_id=state.thread.id, by_name=signer.by.name, reason_ref=reason_ref, since=state.now)

    change(unexpired_thread(thread_id).id, place)


def release_hold(thread_id: UUID | str, signer: Signer, *, reason: str, seen: str = "") -> None:
    """`seen` is the `hold_seq` that the admin's page showed."""
    reason = checked_comment(reason, needed_for="Releasing a hold")

    def release(state: ThreadState) -> None:
        if not is_held(state.thread.id):
            raise Refused("This thread is not on hold.")
        if seen and seen != str(hold_seq(state.thread.id)):
            raise Refused("Another hold has been placed since you opened this page. Read its reason on the record.")
        append_signed(
            state.changeset, AuditKind.HOLD_RELEASED, "release", signer, reason_ref=state.changeset.put_blob(reason)
        )
        Hold.objects.filter(thread_id=state.thread.id).delete()

    change(unexpired_thread(thread_id).id, release)


def _own_refusal(thread: Thread | ThreadRecord) -> str | None:
    if thread.erased_at:
        return "This thread's content has already been erased."
    if thread.status not in ENDED:
        return "This thread has not ended. Let it end, or cancel it, before erasing it."
    return _hold_refusal(thread)


def _hold_refusal(thread: Thread | ThreadRecord) -> str | None:
    return "This thread is on legal hold. Release the hold before erasing it." if is_held(thread.id) else None


@unscoped()  # a flow that called or was called may have gone to another team since
def erasure_refusal(thread: Thread) -> str | None:
    """A parent holds its child's inputs and result, and a child holds parts of its parent. They are erased together."""
    has_copies_left = thread.erased_at and erased_with(thread.id)  # a period erases each thread by itself
    if refusal := _hold_refusal(thread) if has_copies_left else _own_refusal(thread):
        return refusal
    if holders := [each for each in ancestors(thread.parent_id) if not each.erased_at]:
        return f"A thread above this one holds its inputs and result. Erase {holders[-1].id}, which erases both."
    for fork in unerased_forks(thread):
        if refusal := _own_refusal(fork) or _refusal_below(fork):
            return f"Its fork {fork.id} has a copy of its content, and cannot be erased. {refusal}"
    return _refusal_below(thread)


def unerased_forks(thread: Thread) -> list[Thread]:
    return [fork for fork in forks_of(thread.id) if not fork.erased_at]


def _refusal_below(thread: Thread | ThreadRecord) -> str | None:
    for child in descendants(thread.id).filter(erased_at=None):
        if refusal := _own_refusal(child):
            return f"It called thread {child.id}, which cannot be erased. {refusal}"
    return None


def erase_thread(thread_id: UUID | str, signer: Signer, *, reason: str) -> ContentSize:
    """Delete the content of the thread, of its forks and of the threads below them, but keep `reason`.

    Call `scrub` afterwards, or let the sweeper do it.
    """
    reason, thread = checked_comment(reason, needed_for="Erasing"), unexpired_thread(thread_id)
    if refusal := erasure_refusal(thread):
        raise Refused(refusal)
    with unscoped(), bounded_transaction():
        load_state(thread.id, lock=True)  # so that nobody forks it meanwhile
        return erase_locked(lock_threads(threads_to_erase(thread)), signer, reason)


def threads_to_erase(thread: Thread) -> list[Thread]:
    """Without the thread itself, if a period has erased it and left its copies."""
    others = erased_with(thread.id)
    return others if thread.erased_at and others else [thread, *others]


@unscoped()
def erased_with(thread_id: UUID) -> list[Thread]:
    """The threads that an erasure of this one includes: its forks, and all below it and below them."""
    others = descendants(thread_id)
    for fork in forks_of(thread_id):
        others |= Thread.objects.filter(id=fork.id) | descendants(fork.id)
    return list(others.filter(erased_at=None).order_by("depth", "id"))


def lock_threads(threads: Iterable[Thread | ThreadRecord]) -> list[UUID]:
    """Lock them all before the first signature, which takes the installation's lock. That one must come last."""
    thread_ids = [thread.id for thread in sorted(threads, key=lambda thread: thread.depth)]
    for thread_id in thread_ids:
        load_state(thread_id, lock=True)
    return thread_ids


def erase_locked(thread_ids: list[UUID], signer: Signer, reason: str) -> ContentSize:
    """Call in the transaction of `lock_threads`."""

    def erase(state: ThreadState) -> ContentSize:
        thread = state.thread
        if refusal := _own_refusal(thread):
            raise Refused(refusal)
        amount = content_of(thread.id)
        Snapshot.objects.filter(thread_id=thread.id).delete()
        TextChunk.objects.filter(thread_id=thread.id).delete()
        blobs.delete_all(thread.id)
        thread.erased_at, thread.facts, thread.reason, thread.ending_reason = state.now, {}, "", ""
        claims = {"reason_ref": state.changeset.put_blob(reason), **amount._asdict()}
        append_signed(state.changeset, Kind.THREAD_ERASED, "erasure", signer, **claims)
        schedule_scrub()
        return amount

    amounts = []
    for thread_id in thread_ids:
        state, amount = change_state(thread_id, erase)
        erase_cells(state.thread)
        ReviewRequest.objects.filter(thread_id=thread_id).update(summary="", search_text="")
        learning.forget(thread_id)
        erase_fact_tags(thread_id)
        EvalCase.objects.filter(thread_id=thread_id).delete()
        _erase_eval_results(thread_id)
        thread_erased.send(sender=None, thread_id=str(thread_id))
        amounts.append(amount)
    remove_threads(thread_ids)
    for thread_id in thread_ids:
        remove_workspace(thread_id)  # last, since a rollback cannot restore files
    return ContentSize(*map(sum, zip(*amounts, strict=True)))


def _erase_eval_results(thread_id: UUID) -> None:
    """Verdicts stay, for their runs' totals. A person may have chosen the case's name."""
    results = EvalResult.objects.filter(thread_id=thread_id)
    for number, name in enumerate(sorted(set(results.values_list("name", flat=True))), start=1):
        results.filter(name=name).update(name=f"erased-{thread_id.hex[:12]}-{number}", details=None)


def statement_digests(events: QuerySet[Event], signer: str | None = None) -> Iterator[bytes]:
    """What a retired key's list holds for these events: for those of one key, or of any."""
    for data in events.filter(kind__in=STATEMENT_TYPES).values_list("data", flat=True).iterator():
        try:
            if data.get("envelope") and signer in (None, signer_of(data["envelope"])):
                yield message_digest(payload_of(data["envelope"]))
                yield from map(bytes.fromhex, data.get("statements", ()))  # of a tombstone
        except (LookupError, TypeError, ValueError):
            logger.error("A signed envelope is malformed. Run `vidima verify`.")


def expire_thread(thread_id: UUID, signer: Signer, *, days: int) -> None:
    """Delete an erased thread and its events. Its leaves stay in the log, and a signed tombstone is added."""
    seal(thread_id)
    with transaction.atomic():
        thread = _locked_at_once(thread_id)
        if not thread.erased_at or is_held(thread_id):
            raise Refused("This thread is on hold, or has not been erased.")
        if thread.family and (relative := Thread.objects.filter(MAY_GO_ON, family=thread.family).first()):
            raise Refused(f"Its steps tell which effects thread {relative.id} must not repeat, and that can still run.")
        if (later := erased_with(thread_id)) and (earlier := _unerased_origin(thread)):
            raise Refused(f"An erasure of thread {earlier} finds thread {later[0].id} through this one.")
        if not Leaf.objects.filter(chain=thread_id, seq=thread.seq, head=thread.head).exists():
            raise Refused("This thread's newest event is not sealed yet.")
        with installation_chain() as chain:
            claims: dict[str, Any] = {"thread": str(thread_id), "thread_seq": thread.seq, "thread_head": thread.head}
            # A restore may bring the thread back after a rotation, whose list must then have what it signed.
            claims["statements"] = [digest.hex() for digest in statement_digests(Event.objects.filter(chain=thread_id))]
            event = append_signed(
                chain, Kind.THREAD_EXPIRED, "tombstone", signer, **claims, flow=thread.flow, days=days
            )
            Tombstone.objects.create(chain=thread_id, seq=event.seq)
        # Delete decisions first: their trigger finds the tombstone through the request.
        Decision.objects.filter(request__thread_id=thread_id).delete()
        Thread.objects.filter(id=thread_id).delete()
        Event.objects.filter(chain=thread_id).delete()
        blobs.delete_all(thread_id)
        Unindexed.objects.create(thread_id=thread_id)
        schedule_scrub()


@unscoped()
def _unerased_origin(thread: ThreadRecord) -> UUID | None:
    """A thread whose erasure would include this one: one above it, or a source of their top."""
    above = [each.id for each in ancestors(thread.parent_id)]
    origins = Thread.objects.filter(id__in=[*above, *taken_over(above[-1] if above else thread.id)], erased_at=None)
    return origins.values_list("id", flat=True).first()


class Action(StrEnum):
    ERASE = "erase"
    EXPIRE = "expire"


class Due(NamedTuple):
    thread_id: UUID
    flow: str
    finished_at: datetime
    action: Action
    days: int


def due_threads() -> Iterator[Due]:
    """List the threads that are past a period. Writes nothing."""
    now = clock.now()
    for flow, (content_days, metadata_days, *_) in periods_by_flow().items():
        has_live_parent = Exists(Thread.objects.filter(id=OuterRef("parent_id"), status__in=LIVE))
        threads = Thread.objects.filter(~has_live_parent, flow=flow, hold=None)
        if metadata_days is not None:
            cutoff = now - timedelta(days=metadata_days)
            yield from (Due(id, flow, at, Action.EXPIRE, metadata_days) for id, at in _ended_by(threads, cutoff))
            threads = threads.filter(finished_at__gt=cutoff)
        if content_days is not None:
            ended = _ended_by(threads.filter(erased_at=None), now - timedelta(days=content_days))
            yield from (Due(id, flow, at, Action.ERASE, content_days) for id, at in ended)


def enforce(signer: Signer) -> Iterator[tuple[Due, str | None]]:
    """Erase or expire each due thread. Yields it, with the reason if it was skipped."""
    for due in due_threads():
        try:
            _apply(due, signer)
        except (Refused, Unverified) as refusal:
            yield due, str(refusal)
        else:
            yield due, None


def enforce_on_schedule() -> None:
    for due, refusal in enforce(SCHEDULE):
        if refusal:
            logger.warning("Retention skipped thread %s: %s", due.thread_id, refusal)
    scrub()


def _apply(due: Due, signer: Signer) -> None:
    # Verify first: deleting would hide tampering, such as an end time moved into the past.
    verify_thread(due.thread_id)
    with transaction.atomic():
        thread = _locked_at_once(due.thread_id)
        if thread.finished_at != due.finished_at:
            raise Refused("It was retried meanwhile.")
        if not thread.erased_at:
            if refusal := _refusal_above(thread) or _refusal_below(thread):
                raise Refused(refusal)
            below = descendants(thread.id)
            below = (
                below.exclude(flow__in=periods_by_flow()) if below.exists() else below
            )  # those keep their own periods
            children = list(below.filter(erased_at=None).order_by("id"))
            for child in children:
                verify_thread(child.id)
            reason = f"The retention period of {due.days:,} days has passed."
            erase_locked(lock_threads([thread, *children]), signer, reason)
    if due.action == Action.EXPIRE:
        expire_thread(due.thread_id, signer, days=due.days)


def _refusal_above(thread: ThreadRecord) -> str | None:
    """A thread above this one may still read its state, or have it undo its effects."""
    for each in ancestors(thread.parent_id):
        can_be_retried = each.status == Status.FAILED and each.ending_cause != Cause.FAIL and not each.erased_at
        if can_be_retried or not each.has_ended or is_held(each.id):
            return f"Thread {each.id}, above it, can still go on or is on legal hold."
    return None


def _locked_at_once(thread_id: UUID) -> ThreadRecord:
    """Retention does not wait for a lock, which would delay every thread after this one."""
    is_free = lock_free_threads([thread_id])
    thread = load_state(thread_id, lock=False).thread
    if not is_free:
        raise Refused("Another transaction has locked it. The next run tries again.")
    return thread


def _ended_by(threads: QuerySet[Thread], cutoff: datetime) -> Iterator[tuple[UUID, datetime]]:
    """Oldest first, with no cursor left open while the caller deletes."""
    ended = threads.filter(created_at__lte=cutoff, finished_at__lte=cutoff).order_by("created_at", "id")
    rest = Q()
    while some := list(ended.filter(rest).values_list("id", "created_at", "finished_at")[:THREADS_PER_QUERY]):
        yield from ((id, finished_at) for id, _, finished_at in some if finished_at)
        last_id, last_created, _ = some[-1]
        rest = Q(created_at__gte=last_created) & (Q(created_at__gt=last_created) | Q(id__gt=last_id))
