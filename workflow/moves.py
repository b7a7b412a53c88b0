"""Moving the threads of a stored version to a flow's newest one, and checking a deploy against the threads that exist.

Each thread is moved in a transaction of its own, so a move that was interrupted can be run again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet

from workflow.errors import FlowError, Refused, Unverified
from workflow.machine.children import MAX_DEPTH
from workflow.machine.enums import ENDED, LIVE, Actor, Status, checked_comment
from workflow.machine.moves import Plan, move_thread
from workflow.machine.patches import moves_of
from workflow.machine.state import BranchState, ThreadState
from workflow.models import Batch, Branch, Definition, Thread
from workflow.models.threads import MAY_GO_ON
from workflow.runtime.differences import breaking, differences
from workflow.runtime.flow import Flow
from workflow.runtime.migrations import Migrator
from workflow.runtime.moves import describe, plan_move
from workflow.runtime.registry import flow_named, flows
from workflow.store import clock, queries
from workflow.store.queries import NoSuchThread, code_for, load_state, refusal_of, stored_flow
from workflow.store.transaction import change, snapshot
from workflow.text import count_of

THREADS_NAMED = 5


@dataclass
class Report:
    """The ids of threads, grouped by what a move does to them, or by why it leaves them."""

    moved: defaultdict[str, list[UUID]] = field(default_factory=lambda: defaultdict(list))
    left: defaultdict[str, list[UUID]] = field(default_factory=lambda: defaultdict(list))

    @property
    def moved_count(self) -> int:
        return sum(map(len, self.moved.values()))

    @property
    def left_count(self) -> int:
        return sum(map(len, self.left.values()))


class Mover:
    def __init__(self, flow_name: str, version: int, *, with_failed: bool = False) -> None:
        """Raises `Refused` if no thread of that version could be moved, whatever its state."""
        self.flow, self.version, self._with_failed = flow_named(flow_name), version, with_failed
        if version >= self.flow.version:
            newest = self.flow.version
            raise Refused(f"The newest loaded version of {flow_name} is {newest}. Give an earlier one to move from.")
        self._definitions = Definition.objects.filter(flow=flow_name, version=version).in_bulk()
        if not self._definitions:
            raise Refused(f"{flow_name} has never had a version {version} in this database.")
        if refusal := refusal_of(self.flow):
            raise Refused(refusal)
        self._migrators = {key: Migrator(stored_flow(each), self.flow) for key, each in self._definitions.items()}

    def threads(self) -> QuerySet[Thread, UUID]:
        wanted = MAY_GO_ON if self._with_failed else Q(status__in=LIVE)
        threads = Thread.objects.filter(wanted, definition__in=list(self._definitions))
        return threads.order_by("id").values_list("id", flat=True)

    def preview(self, thread_ids: Iterable[UUID]) -> Report:
        """What `move` would do now. It writes nothing."""

        def preview_one(thread_id: UUID) -> str | None:
            with snapshot():
                state = load_state(thread_id, lock=False)
                state.begin(clock.now())
                plan = self._plan(state)
                return " ".join(describe(plan, state)) if plan else None

        return _report(thread_ids, preview_one)

    def move(self, thread_ids: Iterable[UUID], *, by: Actor, authenticated: str, reason: str) -> Report:
        checked_comment(reason, needed_for="Moving")
        for definition in self._definitions.values():
            queries.prepare_move(definition, self.flow)

        def move_one(state: ThreadState) -> str | None:
            if (plan := self._plan(state)) is None:
                return None
            description = " ".join(describe(plan, state))
            move_thread(state, plan, reason, by=by, authenticated=authenticated)
            return description

        return _report(thread_ids, lambda thread_id: change(thread_id, move_one))

    def _plan(self, state: ThreadState) -> Plan | None:
        """None for a thread that has ended, or has been moved, since it was listed."""
        thread = state.thread
        may_be_retried = self._with_failed and thread.status == Status.FAILED
        if thread.version != self.version or (thread.status in ENDED and not may_be_retried):
            return None
        if thread.definition_id not in self._migrators:
            raise Refused(f"The code of version {self.version} has just changed. Run the move again.")
        patches = queries.stored_patches(thread.id, thread.input_ref, moves=moves_of(thread))
        return plan_move(self._migrators[thread.definition_id], state, patches)


def _report(thread_ids: Iterable[UUID], act: Callable[[UUID], str | None]) -> Report:
    report = Report()
    for thread_id in thread_ids:
        try:
            if description := act(thread_id):
                report.moved[description].append(thread_id)
        except NoSuchThread:
            continue  # it has expired since it was listed
        except Refused as refusal:
            report.left[str(refusal)].append(thread_id)
        except Unverified:
            report.left["Its record is damaged. Run `vidima verify`."].append(thread_id)
    return report


def some_of(thread_ids: list[UUID]) -> str:
    more = len(thread_ids) - THREADS_NAMED
    return ", ".join(map(str, thread_ids[:THREADS_NAMED])) + (f" and {more:,} more" if more > 0 else "")


class Finding(NamedTuple):
    heading: str
    details: list[str]
    is_problem: bool = False


def check_deploy(names: Iterable[str] | None = None) -> Iterator[Finding]:
    """What deploying the loaded code would do to the stored threads of these flows, or of all. It writes nothing."""
    loaded = {(flow.name, flow.version): flow for flow in flows()}
    stored: defaultdict[tuple[str, int], list[Definition]] = defaultdict(list)
    for definition in Definition.objects.order_by("created_at"):
        stored[definition.flow, definition.version].append(definition)
    wanted = None if names is None else set(names)
    for name, version in sorted(key for key in loaded.keys() | stored.keys() if wanted is None or key[0] in wanted):
        used = [each for each in stored[name, version] if each.threads.exists()]
        if flow := loaded.get((name, version)):
            yield _changes(flow, used)
        elif Thread.objects.filter(definition__in=used, status__in=LIVE).exists():
            yield _without_code(name, version, used, has_newer=any(n == name and v > version for n, v in loaded))
        if flow is None and (ids := _may_be_undone(used)):
            heading = f"{name} version {version} is needed to undo {count_of(len(ids), 'completed child thread')}:"
            advice = "Keep that code loaded until the threads that called them have ended."
            yield Finding(heading, [some_of(ids), advice], is_problem=True)
        if flow is None and (ids := _not_yet_read(used)):
            heading = f"{name} version {version} is needed to read {count_of(len(ids), 'completed child thread')}:"
            advice = "Keep that code loaded until the threads that called them have gone on."
            yield Finding(heading, [some_of(ids), advice], is_problem=True)
    for batch in Batch.objects.filter(feeding=True).order_by("created_at"):
        if (wanted is None or batch.flow in wanted) and code_for(batch.fingerprint) is None:
            heading = f"Batch {batch.id} has rows left to start, which need {batch.flow} version {batch.version}."
            yield Finding(
                heading, ["Keep that code loaded until they have started, or cancel the batch."], is_problem=True
            )


def _may_be_undone(definitions: list[Definition]) -> list[UUID]:
    """Their completed threads that are below one that could still be cancelled. These cannot be moved."""
    with_undo = [each for each in definitions if each.graph.may_undo]
    found: list[UUID] = []
    level = Thread.objects.filter(MAY_GO_ON)
    for _ in range(MAX_DEPTH if with_undo else 0):
        level = Thread.objects.filter(parent_id__in=level.values("id"), status=Status.COMPLETED)
        found += level.filter(definition__in=with_undo).values_list("id", flat=True)
    return found


def _not_yet_read(definitions: list[Definition]) -> list[UUID]:
    """Their completed threads whose parent has yet to run `into`, as when it is paused or has failed."""
    parents = Thread.objects.filter(MAY_GO_ON)
    done = Thread.objects.filter(
        definition__in=definitions, status=Status.COMPLETED, parent_id__in=parents.values("id")
    )
    branches = Branch.objects.filter(thread_id__in=done.values("parent_id")).values_list("state", flat=True)
    held = {child.id for state in branches.iterator() if (child := BranchState.read(state).visit.child)}
    return [thread_id for thread_id in done.values_list("id", flat=True) if thread_id in held]


def _changes(flow: Flow[Any], used: list[Definition]) -> Finding:
    title = f"{flow.name} version {flow.version}"
    broken = [each for each in used if breaking(stored_flow(each), flow)]
    if refusal_of(flow) or Thread.objects.filter(definition__in=broken, status__in=LIVE).exists():
        changes = dict.fromkeys(text for each in broken for text in breaking(stored_flow(each), flow))
        advice = f"Make it version {flow.version + 1}. Then move its threads, or keep the old code until they end."
        heading = f"{title} has changed in a way that needs a new version:"
        return Finding(heading, [*changes, *_whereabouts(broken), advice], is_problem=True)
    live = Thread.objects.filter(definition__in=used, status__in=LIVE)
    waiting = [each for each in used if live.filter(definition=each).exists()]
    changes = dict.fromkeys(change.text for each in waiting for change in differences(stored_flow(each), flow))
    heading = f"{title} can run its {count_of(live.count(), 'live thread')}"
    return Finding(f"{heading}, with these changes:" if changes else f"{heading}.", list(changes))


def _without_code(name: str, version: int, used: list[Definition], *, has_newer: bool) -> Finding:
    title = f"{name} version {version} is not loaded"
    if not (has_newer and version in flow_named(name).migrations):
        advice = f"Keep its code in VIDIMA_FLOWS, or declare `flow.migrate(from_version={version})` in a newer version."
        return Finding(f"{title}, so its threads would wait:", [*_whereabouts(used), advice], is_problem=True)
    try:
        mover = Mover(name, version)
    except (Refused, FlowError) as refusal:
        return Finding(f"{title}, and its threads cannot be moved:", [str(refusal)], is_problem=True)
    report = mover.preview(list(mover.threads()))
    details = [f"{count_of(len(ids), 'thread')} cannot: {why} ({some_of(ids)})" for why, ids in report.left.items()]
    heading = f"{title}. {count_of(report.moved_count, 'thread')} can go on after `vidima move {name} --from {version}`"
    return Finding(f"{heading}{':' if details else '.'}", details, is_problem=bool(details))


def _whereabouts(definitions: list[Definition]) -> list[str]:
    threads = Thread.objects.filter(definition__in=definitions)
    groups: defaultdict[str, list[UUID]] = defaultdict(list)
    for thread_id, nodes in threads.filter(status__in=LIVE).order_by("created_at").values_list("id", "current_nodes"):
        groups[", ".join(nodes) or "the start"].append(thread_id)
    lines = [f"{count_of(len(ids), 'live thread')} at {nodes}: {some_of(ids)}" for nodes, ids in groups.items()]
    return lines or [f"{count_of(threads.count(), 'thread')} ran on it, and none is live."]
