"""Threads and steps as JSON, for commands and the API."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from workflow.actions import unread_values
from workflow.machine import patches
from workflow.machine.state import Spend as SpendRecord
from workflow.machine.steps import Failed
from workflow.machine.wording import sentence
from workflow.models import Step, Thread
from workflow.models.threads import Spend
from workflow.money import usd_text
from workflow.scheduler import missing_workers
from workflow.signing.canonical import timestamp
from workflow.store import blobs, queries
from workflow.store.call_tree import total_spend
from workflow.store.queries import NoSuchThread, thread_uuid

_THREADS_PER_QUERY = 500


def get_thread(thread_id: UUID | str) -> Thread:
    try:
        return Thread.objects.get(pk=thread_uuid(thread_id))
    except Thread.DoesNotExist:
        raise NoSuchThread(thread_id) from None


def branch_paths(thread_ids: Collection[UUID]) -> dict[UUID, list[str]]:
    """The nodes that each thread has visited; parallel branches are in their declared order."""
    visits: defaultdict[UUID, set[tuple[tuple[int, ...], str]]] = defaultdict(set)
    first_attempts = Step.objects.filter(thread_id__in=thread_ids, attempt=1)
    for thread_id, place, node in first_attempts.values_list("thread_id", "place", "node"):
        visits[thread_id].add((patches.order(place), node))
    return {thread_id: [node for _, node in sorted(visits[thread_id])] for thread_id in thread_ids}


def summaries(threads: QuerySet[Thread]) -> Iterator[dict[str, Any]]:
    remaining = threads.iterator(chunk_size=_THREADS_PER_QUERY)
    while some := list(islice(remaining, _THREADS_PER_QUERY)):
        yield from summaries_of(some)


def summaries_of(threads: Collection[Thread]) -> list[dict[str, Any]]:
    paths = branch_paths([thread.id for thread in threads])
    unserved = missing_workers(threads)
    return [_summary(thread, paths[thread.id], unserved.get(thread.id)) for thread in threads]


def summary(thread: Thread) -> dict[str, Any]:
    return summaries_of([thread])[0]


def details(thread: Thread) -> dict[str, Any]:
    steps = step_summaries(thread, list(thread.steps.order_by("number")))
    unread = [each._asdict() | {"sent_at": timestamp(each.sent_at)} for each in unread_values(thread)]
    children = Thread.objects.filter(parent_id=thread.id).order_by("created_at", "id").values_list("id", flat=True)
    called = {"children": list(map(str, children)), "total_cost": cost(total_spend(thread))}
    return {**summary(thread), "state": queries.state_of(thread), "steps": steps, "unread": unread, **called}


def step_summaries(thread: Thread, steps: list[Step]) -> list[dict[str, Any]]:
    errors = blobs.read_many(thread.id, (step.error_ref for step in steps))
    return [_step(step, error_message(errors.get(step.error_ref or "", b"").decode())) for step in steps]


def error_message(error_text: str) -> str:
    return Failed.message_in(error_text).strip()


def cost(spend: Spend | SpendRecord) -> dict[str, Any]:
    return {
        "usd": None if spend.unpriced_calls else usd_text(spend.cost_nanos),
        "model_input_tokens": spend.input_tokens,
        "model_output_tokens": spend.output_tokens,
        "tool_calls": spend.tool_calls,
    }


def _summary(thread: Thread, branch_path: list[str], missing_worker: str | None) -> dict[str, Any]:
    return {
        "id": str(thread.id),
        "flow": thread.flow,
        "version": thread.version,
        "status": thread.status,
        "reason": missing_worker or sentence(thread.reason),
        "outcome": thread.outcome,
        "priority": thread.priority_name,
        "parent": thread.parent_id and str(thread.parent_id),
        "current_nodes": thread.current_nodes,
        "branch_path": branch_path,
        "facts": thread.facts,
        "cost": cost(thread),
        "created_at": timestamp(thread.created_at),
        "finished_at": thread.finished_at and timestamp(thread.finished_at),
    }


def _step(step: Step, error: str) -> dict[str, Any]:
    outcome, trigger = sentence(step.reason, error), sentence(step.trigger)
    return {
        "step_id": f"{step.thread_id}:{step.number}",
        "node": step.node,
        "visit": step.visit,
        "item": step.item,
        "attempt": step.attempt,
        "status": step.status,
        "reason": f"{step.node} {outcome}" if step.error_ref else outcome or trigger or "first attempt",
        "trigger": trigger or None,
        "policy": sentence(step.policy),
        "started_at": timestamp(step.started_at),
        "finished_at": step.finished_at and timestamp(step.finished_at),
        "input_ref": step.place,
        "output_ref": step.output_ref,
        "error_ref": step.error_ref,
        "prompt_version": step.prompt_version,
        "model": step.model,
        "tool_name": step.tool_name,
        "tool_version": step.tool_version,
        "idempotency_key": step.idempotency_key,
        "cost": cost(step),
    }
