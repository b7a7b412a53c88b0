"""What an export holds. Its figures come from the threads' own rows, and not from the index."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from uuid import UUID

from audit.explorer.charges import charges_of
from workflow.engine.summaries import branch_paths
from workflow.models import Thread
from workflow.money import usd_text
from workflow.signing.canonical import timestamp


class Table(NamedTuple):
    columns: tuple[str, ...]
    rows: Callable[[list[UUID]], Iterator[dict[str, Any]]]
    has_content: bool = False


def _threads(thread_ids: list[UUID]) -> Iterator[dict[str, Any]]:
    paths = branch_paths(thread_ids)
    for thread in Thread.objects.filter(id__in=thread_ids).order_by("created_at", "id"):
        yield vars(thread) | {
            "id": str(thread.id),
            "started_by": thread.started_by_name or thread.started_by,
            "created_at": timestamp(thread.created_at),
            "finished_at": thread.finished_at and timestamp(thread.finished_at),
            "erased_at": thread.erased_at and timestamp(thread.erased_at),
            "branch_path": paths[thread.id],
            "steps": thread.step_count,
            "cost_usd": None if thread.unpriced_calls else usd_text(thread.cost_nanos),
            "known_cost_usd": usd_text(thread.cost_nanos),
        }


def _calls(thread_ids: list[UUID]) -> Iterator[dict[str, Any]]:
    flows = {row[0]: row[1:] for row in Thread.objects.filter(id__in=thread_ids).values_list("id", "flow", "version")}
    for charge in charges_of(flows):
        call = charge.call
        yield vars(call) | {
            "thread": str(call.thread_id),
            "flow": flows[call.thread_id][0],
            "flow_version": flows[call.thread_id][1],
            "call": call.number,
            "node": charge.node,
            "attempt": charge.attempt,
            "purpose": charge.purpose,
            "cost_usd": None if call.cost_nanos is None else usd_text(call.cost_nanos),
            "started_at": timestamp(call.started_at),
            "finished_at": call.finished_at and timestamp(call.finished_at),
        }


_OF_THREAD = (
    *("id", "flow", "version", "status", "cause", "started_by", "created_at", "finished_at", "erased_at"),
    *("branch_path", "steps", "cost_usd", "known_cost_usd", "unpriced_calls"),
    *("input_tokens", "output_tokens", "tool_calls", "outcome"),
)
_OF_CALL = (
    *("thread", "flow", "flow_version", "call", "step", "node", "attempt", "purpose", "kind", "name", "version"),
    *("model", "answered_by", "stand_in", "status", "input_tokens", "output_tokens", "cost_usd", "estimated"),
    *("started_at", "finished_at"),
)
TABLES = {
    "threads": Table(_OF_THREAD, _threads),
    "threads-with-content": Table((*_OF_THREAD, "reason", "facts"), _threads, has_content=True),
    "calls": Table(_OF_CALL, _calls),
}
