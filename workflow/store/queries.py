"""Reading from the database: a thread's current and past state, and the stored versions of flows."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection, transaction
from django.db.models import QuerySet
from msgspec import Struct
from pydantic_core import from_json

from workflow.caching import cached_property
from workflow.definition.graph import Graph
from workflow.definition.state import Append, State, encode_inputs
from workflow.definition.stored_json import drawable
from workflow.errors import FlowError, Refused
from workflow.machine import patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind, Phase
from workflow.machine.moves import upgrade
from workflow.machine.patches import Fold, Move, PatchRef, StoredPatch, fold_before, moves_of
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
from workflow.runtime.differences import StoredFlow, breaking, defaults_needed, layouts_of
from workflow.runtime.flow import Flow
from workflow.runtime.migrations import Migrator
from workflow.runtime.registry import flow_with, flows, load_problems
from workflow.signing.keys import keyring
from workflow.store import blobs, files
from workflow.store.call_tree import DatabaseBudgets, ancestors
from workflow.store.routines import sql_file
from workflow.store.rows import SUMMARY
from workflow.store.sql import Row, placeholders, query, quoted, rows_of, select, table
from workflow.teams import in_scope, unscoped

R = TypeVar("R", bound=Struct)

logger = logging.getLogger("vidima.engine")

SMALL_INPUT_BYTES = 8192
_IS_CHILD_OF_ROOT = "path <> '' AND path NOT LIKE '%%.%%.%%'"
_IS_PARKED = f"phase IN {tuple(phase.value for phase in PARKED)} AND {_IS_CHILD_OF_ROOT}"
_THREAD_AND_BRANCHES = sql_file("workflow", "load_thread").format(
    thread=quoted(table(Thread).columns, "thread."),
    branch=quoted(table(Branch).columns, "branch."),
    is_parked=_IS_PARKED,
)


class NoSuchThread(Refused):
    def __init__(self, thread_id: object) -> None:
        super().__init__(f"There is no thread {thread_id}.")


def thread_uuid(thread_id: UUID | str) -> UUID:
    try:
        return UUID(str(thread_id))
    except ValueError:
        raise NoSuchThread(thread_id) from None


def records(record: type[R], rows: QuerySet[Any]) -> list[R]:
    return [record(**row) for row in rows.values(*record.__struct_fields__)]


def load_state(thread_id: UUID, *, lock: bool, with_input: bool = False) -> ThreadState:
    """With `lock`, the thread stays as read until the transaction ends. Without, the commit checks its revision."""
    # SQLite locks the whole database when a transaction begins.
    if lock and connection.features.has_select_for_update:
        # In a statement of its own: one that waits for the lock reads other tables as they were before it waited.
        query(f"SELECT 1 FROM {table(Thread).name} WHERE id = %s FOR NO KEY UPDATE", thread_id)
    if not (found := query(_THREAD_AND_BRANCHES, SMALL_INPUT_BYTES if with_input else 0, thread_id)):
        raise NoSuchThread(thread_id)
    width = len(table(Thread).columns)
    thread = ThreadRecord(**rows_of(Thread, [found[0][:width]])[0])
    if not in_scope(thread.flow):
        raise NoSuchThread(thread_id)
    branch_rows = rows_of(Branch, (row[width:-5] for row in found if row[width] is not None))
    branches = {row["path"]: _branch(row) for row in branch_rows}
    layouts, defaults, pauses, salt, body = found[0][-5:]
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
        paused=bool(pauses),
        stored_layout=(layouts, defaults),
        stored_summary=SUMMARY.values(thread),
        stored_input=blobs.record_of(thread_id, thread.input_ref, salt, body) if body else None,
        days=DatabaseDayLedger(thread.parent_id),
        shared_budgets=DatabaseBudgets(thread_id) if thread.parent_id or graph.has_calls else None,
    )


def _branch(row: Row) -> BranchRecord:
    del row["attempt"]  # read through `Step`
    return BranchRecord(**{**row, "state": BranchState.read(row["state"])})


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
        where = f"phase = %s AND node = %s AND {_IS_CHILD_OF_ROOT} AND path NOT IN ({placeholders(but)})"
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

    def last_event(self, kind: str, *, before: int) -> EventRecord | None:
        rows = select(
            Event, "chain = %s AND seq < %s AND kind = %s ORDER BY seq DESC LIMIT 1", self.thread_id, before, str(kind)
        )
        return EventRecord(**rows[0]) if rows else None

    def last_completed(self, nodes: Collection[str], *, before: int) -> StepRecord | None:
        where = f"thread_id = %s AND number < %s AND status = 'completed' AND node IN ({placeholders(nodes)})"
        rows = select(StoredStep, f"{where} ORDER BY number DESC LIMIT 1", self.thread_id, before, *nodes)
        return StepRecord(**rows[0]) if rows else None

    def patches_at(self, places: Collection[str]) -> list[PatchRef]:
        return patches_at(self.thread_id, places)

    def blob(self, digest: str) -> bytes:
        return blobs.read(self.thread_id, digest)

    def salt_of(self, digest: str) -> bytes | None:
        return blobs.salt_of(self.thread_id, digest)

    def listing_of(self, sha256: str) -> str | None:
        return files.listing_of(self.thread_id, sha256)

    def blobs_among(self, digests: Collection[str]) -> set[str]:
        return blobs.among(self.thread_id, digests)


@dataclass(frozen=True)
class DatabaseDayLedger:
    parent_id: UUID | None = None

    @cached_property
    def callers(self) -> dict[str, int | None]:
        return {each.flow: graph_with(each.definition_id).daily_nanos for each in ancestors(self.parent_id)}

    def read(self, flow: str, day: str, *, lock: bool = False) -> DayTotal:
        rows = Day.objects.filter(flow=flow, day=day)
        if lock:
            Day.objects.bulk_create([Day(flow=flow, day=day)], ignore_conflicts=True)
            rows = rows.select_for_update()
        return next((DayTotal(*row) for row in rows.values_list(*DayTotal._fields)), DayTotal(flow, day))


def patches_by(thread_id: UUID, nodes: Collection[str], *, up_to: int | None, limit: int) -> list[PatchRef]:
    bound = [] if up_to is None else [up_to]
    where = f"node IN ({placeholders(nodes)}) AND output_ref IS NOT NULL{' AND number <= %s' * len(bound)}"
    return _completed(thread_id, f"{where} ORDER BY number DESC LIMIT %s", *nodes, *bound, limit)


def patches_at(thread_id: UUID, places: Collection[str]) -> list[PatchRef]:
    # SQLite uses a partial index only for a query that repeats its condition.
    where = f"status IN ('running', 'waiting', 'completed') AND place IN ({placeholders(places)})"
    return _completed(thread_id, where, *places)


def patches_under(thread_id: UUID, place: str) -> list[PatchRef]:
    return _completed(thread_id, "place LIKE %s", f"{place}.%")


def _completed(thread_id: UUID, where: str, *arguments: Any) -> list[PatchRef]:
    sql = f"SELECT place, number, node, COALESCE(output_ref, '') FROM {table(StoredStep).name} WHERE thread_id = %s"
    return [PatchRef(*row) for row in query(f"{sql} AND status = 'completed' AND {where}", thread_id, *arguments)]


def events_at(thread_id: UUID, seqs: Collection[int]) -> list[EventRecord]:
    return _events(thread_id, f"seq IN ({placeholders(seqs)})", *seqs)


def starts_with_approval(thread_id: UUID, opened: int, *, after: int) -> list[EventRecord]:
    """The pattern may match other events too, so the caller checks each."""
    where = "seq > %s AND kind = %s AND data LIKE %s"
    return _events(thread_id, where, after, Kind.STEP_STARTED.value, f'%"approvals":%{opened}%')


def _events(thread_id: UUID, where: str, *arguments: Any) -> list[EventRecord]:
    return [EventRecord(**row) for row in select(Event, f"chain = %s AND {where} ORDER BY seq", thread_id, *arguments)]


def stored_patches(
    thread_id: UUID, input_ref: str, *, seen_from: str = patches.INPUTS, moves: Sequence[Move] | None = None
) -> list[StoredPatch]:
    """Those of the inputs, the steps and `moves`. By default, the thread's moves are looked up."""
    if moves is None:
        moves = moves_of(Thread.objects.only("moves").get(id=thread_id))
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
    refs += [(move.place, 0, move.patch_ref) for move in moves if move.patch_ref]
    bodies = blobs.read_all(thread_id, (ref for _, _, ref in refs))
    return [StoredPatch(place, step, bodies[ref]) for place, step, ref in refs]


def state_of(thread: Thread) -> dict[str, Any]:
    """As plain JSON, with what its unfinished branches have written so far. Empty once erased."""
    if thread.erased_at:
        return {}
    return _plain(Fold(patches.ROOT, stored_patches(thread.id, thread.input_ref, moves=moves_of(thread))).values)


def typed_state(thread: Thread, *, known_as: Flow[Any] | None = None) -> State:
    """As an instance of its flow's class. Two files may each hold a copy of that, and `known_as` is the caller's."""
    if thread.erased_at:
        raise Refused(f"The content of thread {thread.id} was erased.")
    flow = code_of(thread)
    flow = known_as if known_as and known_as.graph.fingerprint == flow.graph.fingerprint else flow
    values = Fold(patches.ROOT, stored_patches(thread.id, thread.input_ref, moves=moves_of(thread))).values
    # Fields that a deploy has added since the thread ended.
    defaults = {name: each for name, each in flow.fields.items() if each.has_default or isinstance(each, Append)}
    added = encode_inputs({name: each for name, each in defaults.items() if name not in values}, {})
    state: State = flow.state({change.field: change.value for change in added} | values)
    return state


def state_before(thread: Thread, place: str, *, step: int | None = None) -> dict[str, Any]:
    """The exact state that the visit at `place` was given: in that step, or else as it would be now."""
    if thread.erased_at:
        return {}
    moves = [move for move in moves_of(thread) if step is None or move.steps < step]
    return _plain(fold_before(place, stored_patches(thread.id, thread.input_ref, moves=moves)).values)


def state_to_undo(thread: Thread, place: str) -> dict[str, Any]:
    """The exact state that the undo node at `place` was given: that which its effect left."""
    moves = Event.objects.filter(chain=thread.id, kind=Kind.MOVED).order_by("-seq").values_list("data", flat=True)
    effect = next(move["undoes"] for move in moves.iterator() if move["place"] == place)
    return state_before(thread, f"{effect}.0.0")  # a place that comes directly after the effect's


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    return {name: drawable(value) for name, value in state.items()}


def register_all() -> None:
    """Logs each flow that did not load or is refused. Its threads wait, and the other flows run."""
    problems = list(load_problems().values())
    for flow in flows():
        if refusal := refusal_of(flow):
            problems.append(refusal)
        else:
            register(flow)
    for problem in problems:
        logger.error("%s", problem)


def ensure_registered(flow: Flow[Any]) -> None:
    if not _is_registered(flow):
        register(flow)


def state_to_start(flow: Flow[Any], thread: ThreadRecord) -> ThreadState:
    """The state of a new thread. Registers the flow if one query does not find it registered."""
    pauses = f"SELECT COUNT(*) FROM {table(Pause).name} WHERE flow = %s"
    sql = f"SELECT layouts, defaults, ({pauses}) FROM {table(Definition).name} WHERE fingerprint = %s"
    found = query(sql, flow.name, flow.graph.fingerprint)
    if not (found and _is_stored_as(flow, *found[0][:2])):
        register(flow)
    paused = bool(found[0][2]) if found else is_paused(flow.name)
    return ThreadState(flow.graph, thread, {}, DatabaseLoader(thread.id), keyring, paused=paused)


def register(flow: Flow[Any]) -> None:
    """Store the flow's definition. Raises `FlowError` if it needs a new version."""
    graph = flow.graph
    fields = {"description": graph.model_dump(mode="json"), "layouts": layouts_of(flow)}
    same_version = Definition.objects.filter(flow=graph.name, version=graph.version)
    if same_version.filter(fingerprint=graph.fingerprint, defaults=None, **fields).exists():
        _store_team(flow)
        return
    with transaction.atomic():
        stored = same_version.select_for_update().order_by("created_at").in_bulk()
        if refusal := refusal_of(flow):
            raise FlowError(refusal)
        own, defaults = stored.get(graph.fingerprint), None
        if not any(each.was_moved_from or each.threads.exists() for each in stored.values()):
            same_version.filter(pk__in=stored.keys() - {graph.fingerprint}).delete()
        elif own:
            defaults = defaults_needed(stored_flow(own), flow) or None
        Definition.objects.update_or_create(
            fingerprint=graph.fingerprint,
            defaults={"flow": graph.name, "version": graph.version, "defaults": defaults, **fields},
        )
        _store_team(flow)


def _store_team(flow: Flow[Any]) -> None:
    """The newest version decides. It is stored so that threads stay with their team when the code is removed."""
    stored = Definition.objects.filter(flow=flow.name)
    newer = stored.filter(version__gt=flow.version).values_list("team", flat=True).first()
    team = flow.team if newer is None else newer
    if (others := stored.exclude(team=team)).exists():
        others.update(team=team)


@unscoped()
def flow_teams() -> dict[str, str]:
    """The team of each stored or loaded flow. A team that the code has just gained counts before it is stored."""
    stored = dict(Definition.objects.values_list("flow", "team").distinct())
    loaded = {flow.name: flow.team for flow in flows()}
    return loaded | {name: team or loaded.get(name, team) for name, team in stored.items()}


def refusal_of(flow: Flow[Any]) -> str | None:
    """Why the flow needs a new version, if it does. Code that was accepted before still is, for a rollback."""
    stored = Definition.objects.filter(flow=flow.name, version=flow.version).order_by("created_at")
    changes = {each: breaking(stored_flow(each), flow) for each in stored}
    if any(each.pk == flow.graph.fingerprint and not found for each, found in changes.items()):
        return None
    listed = dict.fromkeys(text for each, found in changes.items() if found and each.threads.exists() for text in found)
    if not listed:
        return None
    lines = [f"Flow {flow.name} has changed, but is still version {flow.version}, which has threads:", *listed]
    advice = f"Make it version {flow.version + 1}. Then move its threads, or keep the old code loaded until they end."
    return "\n  ".join(lines) + f"\n{advice}"


def stored_flow(definition: Definition) -> StoredFlow:
    return StoredFlow(definition.graph, definition.layouts, definition.defaults or {})


def code_to_run(state: ThreadState) -> Flow[Any] | None:
    """As `code_for`, and usually without a query."""
    flow = flow_with(state.thread.definition_id)
    return flow if flow and _is_stored_as(flow, *state.stored_layout) else code_for(state.thread.definition_id)


def code_for(fingerprint: str) -> Flow[Any] | None:
    """The loaded flow that can run a definition's threads: its own code, or a change to it that needs no version."""
    flow = flow_with(fingerprint)
    if (flow and _is_registered(flow)) or (stored := Definition.objects.filter(pk=fingerprint).first()) is None:
        return flow
    flow = next((each for each in flows() if (each.name, each.version) == (stored.flow, stored.version)), None)
    return flow if flow and not (breaking(stored_flow(stored), flow) or refusal_of(flow)) else None


def _is_registered(flow: Flow[Any]) -> bool:
    sql = f"SELECT layouts, defaults FROM {table(Definition).name} WHERE fingerprint = %s"
    return any(_is_stored_as(flow, *row) for row in query(sql, flow.graph.fingerprint))


def _is_stored_as(flow: Flow[Any], layouts: str | None, defaults: str | None) -> bool:
    if not layouts or (stored := from_json(layouts)) != layouts_of(flow):
        return False
    return not (defaults and breaking(StoredFlow(flow.graph, stored, from_json(defaults)), flow))


def pin_to(state: ThreadState, flow: Flow[Any]) -> None:
    """Call with the result of `code_for`, before that code writes to the thread. Older code then no longer runs it."""
    thread = state.thread
    if thread.definition_id != flow.graph.fingerprint and patches.ROOT in state.branches and not thread.erased_at:
        definition = Definition.objects.get(pk=thread.definition_id)
        prepare_move(definition, flow)
        upgrade(state, flow.graph, Migrator(stored_flow(definition), flow).changes({}))


def prepare_move(definition: Definition, flow: Flow[Any]) -> None:
    """Store what the threads of `definition` will need once they run under `flow`."""
    ensure_registered(flow)
    if not definition.was_moved_from:
        Definition.objects.filter(pk=definition.pk).update(was_moved_from=True)
    target = Definition.objects.filter(pk=flow.graph.fingerprint).only("defaults")
    needed = defaults_needed(stored_flow(definition), flow)
    if needed and needed.keys() - (target.get().defaults or {}).keys():
        with transaction.atomic():
            target.update(defaults=needed | (target.select_for_update(no_key=True).get().defaults or {}))


def code_in(state: ThreadState) -> Flow[Any]:
    """As `code_of`, for a rule that stores a value with the flow's types."""
    flow = code_of(state.thread)
    pin_to(state, flow)
    return flow


def graph_with(fingerprint: str) -> Graph:
    """From the flow's code where this process has it, since limits may have been tuned; else as it was stored."""
    flow = flow_with(fingerprint)
    return flow.graph if flow else Definition.objects.get(pk=fingerprint).graph


def code_of(thread: Thread | ThreadRecord) -> Flow[Any]:
    """The flow that a thread is pinned to, for what needs its types."""
    if flow := code_for(thread.definition_id):
        return flow
    raise Refused(f"This needs the code of {thread.flow} version {thread.version}, which VIDIMA_FLOWS does not name.")
