"""Streamed text in the database: writing it, and expiring it. It is no part of a thread's record."""

from datetime import timedelta
from uuid import UUID

from django.db.models import Max

from workflow.definition.checks import may_reach_a_gate
from workflow.machine.enums import CallStatus, Phase
from workflow.models import Branch, Call, TextChunk, Thread
from workflow.runtime.streaming import RESET
from workflow.store import clock
from workflow.store.queries import graph_with
from workflow.store.sql import query, table
from workflow.store.transaction import bounded_transaction

KEPT_FOR = timedelta(hours=1)  # after a call's last chunk
EXPIRIES_AT_ONCE = 10_000
_MAY_STREAM = tuple(status.value for status in (CallStatus.RUNNING, CallStatus.COMPLETED, CallStatus.REUSED))


def write(thread_id: UUID, call: int, piece: int, body: bytes, *, lock_seconds: float | None = None) -> None:
    """Nothing is written once the call has failed or its step has ended, so no text follows a reset or an erasure."""
    chunks = table(TextChunk).name
    # The thread's lock gives the chunk its place among the thread's events and other chunks.
    with bounded_transaction(lock_seconds=lock_seconds):
        locked = Thread.objects.select_for_update(no_key=True).only("seq", "definition", "parent_id")
        if (thread := locked.filter(id=thread_id).first()) is None:
            return
        running = query(
            f"""
            SELECT b.node, b.step,
                (SELECT MAX(number) FROM {chunks} WHERE thread_id = c.thread_id),
                (SELECT MAX(piece) FROM {chunks} WHERE thread_id = c.thread_id AND "call" = c.number),
                (SELECT draft FROM {chunks} WHERE thread_id = c.thread_id AND "call" = c.number AND piece = 1)
            FROM {table(Call).name} c JOIN {table(Branch).name} b ON b.thread_id = c.thread_id AND b.step = c.step
            WHERE c.thread_id = %s AND c.number = %s AND c.status IN {_MAY_STREAM} AND b.phase = %s
            """,
            *(thread_id, call, Phase.RUNNING.value),
        )
        for node, step, last_number, last_piece, draft in running:
            if piece > (last_piece or 0):  # or else this is a retry, after a commit whose answer was lost
                TextChunk.objects.create(
                    thread_id=thread_id,
                    number=(last_number or 0) + 1,
                    seq=thread.seq,
                    node=node,
                    step=step,
                    call=call,
                    piece=piece,
                    draft=_is_draft(thread, node) if draft is None else bool(draft),
                    body=body,
                    written_at=clock.now(),
                )


def _is_draft(thread: Thread, node: str) -> bool:
    """A child's result may go on to a gate of its parent."""
    return thread.parent_id is not None or may_reach_a_gate(graph_with(thread.definition_id), node)


def expire() -> None:
    """A call's last chunk stays, as a reset. A caller who has only part of the text is then told to drop it."""
    long_ago = clock.now() - KEPT_FOR
    old = TextChunk.objects.filter(is_expired=False, written_at__lt=long_ago)
    for thread_id, call in list(old.values_list("thread_id", "call").distinct()[:EXPIRIES_AT_ONCE]):
        of_call = TextChunk.objects.filter(thread_id=thread_id, call=call)
        with bounded_transaction():
            last = of_call.aggregate(piece=Max("piece"), at=Max("written_at"))
            if last["at"] and last["at"] < long_ago:
                of_call.filter(piece__lt=last["piece"]).delete()
                of_call.filter(piece=last["piece"]).update(body=RESET, is_expired=True)
