"""Reading from the database: a thread's current and past state, and the stored versions of flows."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection, transaction
from django.db.models import QuerySet
from pydantic_core import from_json

from workflow.definition.graph import Graph
from workflow.definition.stored_json import plain
from workflow.errors import FlowError, Refused
from workflow.machine import patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind, Phase
from workflow.machine.patches import Fold, PatchRef, StoredPatch, fold_before
from workflow.machine.state import (
    PARKED,
    BranchRecord,
    BranchState,
    CallRecord,
    DayTotal,
    DeliveryRecord,
    StepRecord,
    ThreadRecord,
    ThreadState,
)
from workflow.models import Branch, Call, Definition, Delivery, Event, Pause, Step, StoredStep, Thread
from workflow.models.operations import Day
from workflow.runtime.differences import Layouts, StoredFlow, differences, layouts_of
from workflow.runtime.flow import Flow
from workflow.runtime.registry import flow_with, flows
from workflow.signing.keys import keyring
from workflow.store import blobs
from workflow.store.sql import Row, query, select, table

R = TypeVar("R")

_IS_CHILD_OF_ROOT = "path <> '' AND path NOT LIKE '%%.%%.%%'"
_IS_PARKED = f"phase IN {tuple(phase.value for phase in PARKED)} AND {_IS_CHILD_OF_ROOT}"


class NoSuchThread(Refused):
    def __init__(self, thread_id: object) -> None:
        super().__init__(f"There is no thread {thread_id}.")


def thread_uuid(thread_id: UUID | str) -> UUID:
    try:
        return UUID(str(thread_id))
    except ValueError:
        raise NoSuchThread(thread_id) from None


def field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def records(record: type[R], rows: QuerySet[Any]) -> list[R]:
    return [record(**row) for row in rows.values(*field_names(record))]


def load_state(thread_id: UUID, *, lock: bool) -> ThreadState:
    """With `lock`, the thread stays as read until the transaction ends. Without, the commit checks its revision."""
    # SQLite locks the whole database when a transaction begins.
    locking = " FOR NO KEY UPDATE" if lock and connection.features.has_select_for_update else ""
    found = select(Thread, f"id = %s{locking}", thread_id)
    if not found:
        raise NoSuchThread(thread_id)
    thread = ThreadRecord(**found[0])
    branches = {branch.path: branch for branch in _branches(thread_id, f"NOT ({_IS_PARKED})")}
    root, unloaded = branches.get(patches.ROOT), set()
    if root and root.phase == Phase.SPLIT:
        sql = f"SELECT DISTINCT phase, node FROM {table(Branch).name} WHERE thread_id = %s AND {_IS_PARKED}"
        unloaded = set(query(sql, thread_id))
    graph, loader = graph_with(thread.definition_id), DatabaseLoader(thread_id)
    return ThreadState(
        graph,
        thread,
        branches,
        loader,
        keyring,
        unloaded=unloaded,
        paused=is_paused(thread.flow),
        days=DatabaseDayLedger(thread.flow),
    )


def _branch(row: Row) -> BranchRecord:
    del row["attempt"]  # read through `Step`
    return BranchRecord(**{**row, "state": BranchState.model_validate(row["state"])})


def _branches(thread_id: UUID, where: str, *arguments: Any) -> list[BranchRecord]:
    rows = select(Branch, f"thread_id = %s AND {where}", thread_id, *arguments)
    return [_branch(row) for row in rows]


def is_current(thread_id: UUID, revision: int) -> bool:
    return bool(query(f"SELECT 1 FROM {table(Thread).name} WHERE id = %s AND revision = %s", thread_id, revision))


def is_paused(flow: str) -> bool:
    return bool(query(f"SELECT 1 FROM {table(Pause).name} WHERE flow = %s", flow))


@dataclass(frozen=True)
class DatabaseLoader:
    thread_id: UUID

    def step(self, number: int) -> StepRecord:
        return StepRecord(**select(Step, "thread_id = %s AND number = %s", self.thread_id, number)[0])

    def given_up(self) -> list[StepRecord]:
        rows = select(StoredStep, "thread_id = %s AND settled_as = 'give_up' ORDER BY number", self.thread_id)
        return [StepRecord(**row) for row in rows]

    def count_deferred(self) -> int:
        return StoredStep.objects.filter(thread_id=self.thread_id, status="deferred").count()

    def call(self, number: int) -> CallRecord:
        return CallRecord(**select(Call, "thread_id = %s AND number = %s", self.thread_id, number)[0])

    def open_calls(self) -> list[CallRecord]:
        return [CallRecord(**row) for row in select(Call, "thread_id = %s AND status = 'running'", self.thread_id)]

    def first_kept(self, wait: str) -> DeliveryRecord | None:
        return self._delivery(wait, "step IS NULL ORDER BY seq LIMIT 1")

    def count_kept(self, wait: str) -> int:
        sql = f"SELECT COUNT(*) FROM {table(Delivery).name} WHERE thread_id = %s AND wait = %s AND step IS NULL"
        return int(query(sql, self.thread_id, wait)[0][0])

    def delivery(self, wait: str, key_digest: str) -> DeliveryRecord | None:
        return self._delivery(wait, "key_digest = %s", key_digest)

    def _delivery(self, wait: str, where: str, *arguments: Any) -> DeliveryRecord | None:
        rows = select(Delivery, f"thread_id = %s AND wait = %s AND {where}", self.thread_id, wait, *arguments)
        return DeliveryRecord(**rows[0]) if rows else None

    def branch(self, path: str) -> BranchRecord | None:
        return next(iter(_branches(self.thread_id, "path = %s", path)), None)

    def parked(
        self, phase: str, node: str, *, but: Collection[str], limit: int | None, due_by: datetime | None
    ) -> list[BranchRecord]:
        where = f"phase = %s AND node = %s AND {_IS_CHILD_OF_ROOT} AND path NOT IN ({_placeholders(but)})"
        arguments: list[Any] = [str(phase), node, *but]
        if due_by:
            where += " AND due_at <= %s"
            arguments.append(connection.ops.adapt_datetimefield_value(due_by))
        if limit:
            where += f" ORDER BY LENGTH(path), path LIMIT {limit:d}"
        return _branches(self.thread_id, where, *arguments)

    def events_at(self, seqs: Collection[int]) -> list[EventRecord]:
        return events_at(self.thread_id, seqs)

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        return records(EventRecord, Event.objects.filter(chain=self.thread_id, kind__in=kinds).order_by("seq"))

    def blob(self, digest: str) -> bytes:
        return blobs.read(self.thread_id, digest)

    def salt_of(self, digest: str) -> bytes | None:
        return blobs.salt_of(self.thread_id, digest)

    def blobs_among(self, digests: Collection[str]) -> set[str]:
        return blobs.among(self.thread_id, digests)


@dataclass(frozen=True)
class DatabaseDayLedger:
    flow: str

    def read(self, day: str) -> DayTotal:
        found = Day.objects.filter(flow=self.flow, day=day).values_list(*DayTotal._fields)
        return next((DayTotal(*row) for row in found), DayTotal(day))


def patches_by(thread_id: UUID, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
    bound = [] if up_to is None else [up_to]
    where = f"node IN ({_placeholders(nodes)}) AND output_ref IS NOT NULL{' AND number <= %s' * len(bound)}"
    return _completed(thread_id, f"{where} ORDER BY number DESC LIMIT %s", *nodes, *bound, limit)


def patches_at(thread_id: UUID, places: Collection[str]) -> list[PatchRef]:
    # SQLite uses a partial index only for a query that repeats its condition.
    where = f"status IN ('running', 'waiting', 'completed') AND place IN ({_placeholders(places)})"
    return _completed(thread_id, where, *places)


def patches_under(thread_id: UUID, place: str) -> list[PatchRef]:
    return _completed(thread_id, "place LIKE %s", f"{place}.%")


def _completed(thread_id: UUID, where: str, *arguments: Any) -> list[PatchRef]:
    sql = f"SELECT place, number, node, COALESCE(output_ref, '') FROM {table(StoredStep).name} WHERE thread_id = %s"
    return [PatchRef(*row) for row in query(f"{sql} AND status = 'completed' AND {where}", thread_id, *arguments)]


def events_at(thread_id: UUID, seqs: Collection[int]) -> list[EventRecord]:
    return _events(thread_id, f"seq IN ({_placeholders(seqs)})", *seqs)


def starts_with_approval(thread_id: UUID, opened: int) -> list[EventRecord]:
    """The pattern may match other events too, so the caller checks each."""
    where = "seq > %s AND kind = %s AND data LIKE %s"
    return _events(thread_id, where, opened, Kind.STEP_STARTED.value, f'%"approvals":%{opened}%')


def _events(thread_id: UUID, where: str, *arguments: Any) -> list[EventRecord]:
    return [EventRecord(**row) for row in select(Event, f"chain = %s AND {where} ORDER BY seq", thread_id, *arguments)]


def _placeholders(values: Collection[Any]) -> str:
    return ", ".join(["%s"] * len(values))


def stored_patches(thread_id: UUID, input_ref: str, *, seen_from: str = patches.INPUTS) -> list[StoredPatch]:
    sql = (
        f"SELECT place, number, output_ref FROM {table(StoredStep).name} WHERE thread_id = %s AND status = 'completed'"
    )
    if len(slots := seen_from.split(".")) > 1:
        # An item of a map does not read the patches of the other items.
        split, own_branch = f"{slots[0]}.%", f"{slots[0]}.{slots[1]}.%"
        steps = query(f"{sql} AND (place NOT LIKE %s OR place LIKE %s)", thread_id, split, own_branch)
    else:
        steps = query(sql, thread_id)
    refs = [(patches.INPUTS, 0, input_ref), *(step for step in steps if step[2])]
    bodies = blobs.read_all(thread_id, (ref for _, _, ref in refs))
    return [StoredPatch(place, step, bodies[ref]) for place, step, ref in refs]


def state_of(thread: Thread) -> dict[str, Any]:
    """As plain JSON, with what its unfinished branches have written so far. Empty once erased."""
    return _plain({} if thread.erased_at else Fold(patches.ROOT, stored_patches(thread.id, thread.input_ref)).values)


def state_before(thread: Thread, place: str) -> dict[str, Any]:
    """The exact state that the visit at `place` was given."""
    return _plain({} if thread.erased_at else fold_before(place, stored_patches(thread.id, thread.input_ref)).values)


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return {name: plain(value) for name, value in state.items()}


def register_all() -> None:
    for flow in flows():
        register(flow)


def ensure_registered(flow: Flow[Any]) -> None:
    if _stored_layouts(flow.graph.fingerprint) != layouts_of(flow):
        register(flow)


def register(flow: Flow[Any]) -> None:
    """Store this version of the flow. Refuses a changed graph under a version that already has threads."""
    graph, layouts = flow.graph, layouts_of(flow)
    description = graph.model_dump(mode="json")
    same_version = Definition.objects.filter(flow=graph.name, version=graph.version)
    if same_version.filter(fingerprint=graph.fingerprint, description=description, layouts=layouts).exists():
        return
    with transaction.atomic():
        stored = same_version.select_for_update().first()
        if stored and (
            changes := [each.text for each in differences(StoredFlow(stored.graph, stored.layouts, {}), flow)]
        ):
            if stored.threads.exists():
                listed = "".join(f"\n  {change}" for change in changes)
                raise FlowError(
                    f"Flow {graph.name} has changed, but is still version {graph.version}, which has threads:{listed}\n"
                    f"Make it version {graph.version + 1}, and keep the old code loaded until its threads have ended."
                )
            stored.delete()
        Definition.objects.update_or_create(
            fingerprint=graph.fingerprint,
            defaults={"flow": graph.name, "version": graph.version, "description": description, "layouts": layouts},
        )


def code_for(fingerprint: str) -> Flow[Any] | None:
    """The loaded flow that reads a definition's values as they were stored."""
    if (flow := flow_with(fingerprint)) is None:
        return None
    stored = _stored_layouts(fingerprint)
    return flow if stored is None or stored == layouts_of(flow) else None


def _stored_layouts(fingerprint: str) -> Layouts | None:
    found = query(f"SELECT layouts FROM {table(Definition).name} WHERE fingerprint = %s", fingerprint)
    layouts: Layouts | None = from_json(found[0][0]) if found and found[0][0] else None
    return layouts


def graph_with(fingerprint: str) -> Graph:
    """From the flow's code where this process has it, since limits may have been tuned; else as it was stored."""
    flow = flow_with(fingerprint)
    return flow.graph if flow else Definition.objects.get(pk=fingerprint).graph


def code_of(thread: Thread | ThreadRecord) -> Flow[Any]:
    """The flow that a thread is pinned to, for what needs its types."""
    if flow := code_for(thread.definition_id):
        return flow
    raise Refused(f"This needs the code of {thread.flow} version {thread.version}, which VIDIMA_FLOWS does not name.")
