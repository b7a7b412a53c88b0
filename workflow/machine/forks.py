"""Starting a thread from a step of another, and holding an effect that would repeat or undo what the other relies on.

A thread and its forks, at any depth, are a *family*. `workflow/runtime/forks.py` decides where a fork starts.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple, Self
from uuid import UUID

import msgspec

from workflow.definition.graph import START, Change, Graph
from workflow.definition.reach import reach, targets_on_success
from workflow.definition.values import Budget
from workflow.machine import lifecycle
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Kind, StepStatus, checked_comment
from workflow.machine.gates import bar_policy
from workflow.machine.patches import INPUTS, pack, visit_key
from workflow.machine.reasons import Code, Explanation, code_of
from workflow.machine.repairs import enter
from workflow.machine.state import Counters, Edit, StepRecord, ThreadState, Visit
from workflow.machine.transitions import go_on
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import sign

LABEL = "forked"  # of the edge from START to the fork's first node


@dataclass(frozen=True, kw_only=True)
class Plan:
    source: str
    source_seq: int
    source_head: str
    family: str
    step: int  # the first of the source's steps that the fork does not take over
    node: str
    fields: list[str]  # that the admin has set
    rechecked: str | None  # the gate whose `recheck` runs before `node`
    editors: dict[str, list[str]]  # these two are as in the source's `Counters`
    patchers: list[str]
    starters: list[str]  # of the source, and of its own sources
    edits: list[tuple[Edit, bytes]]  # each with the content of its `unedited_ref`
    inputs: list[Change]  # the whole state

    @classmethod
    def of(cls, event: EventRecord, inputs: list[Change], blob: Callable[[str], bytes]) -> Self:
        edits = [(edit, blob(edit.unedited_ref or "")) for edit in _edits_in(event.data)]
        return cls(inputs=inputs, edits=edits, **{name: event.data[name] for name in _AS_PLANNED})


_AS_PLANNED = [field.name for field in fields(Plan) if field.name not in ("inputs", "edits")]


def _edits_in(claims: Mapping[str, Any]) -> list[Edit]:
    return msgspec.convert(claims["edits"], list[Edit])


def counters_at_start(claims: Mapping[str, Any], graph: Graph) -> Counters:
    starters, patchers = tuple(claims["starters"]), tuple(claims["patchers"])
    counters = Counters(editors=dict(claims["editors"]), starters=starters, patchers=patchers)
    for index, edit in enumerate(_edits_in(claims), start=1):
        counters.edits.setdefault(graph.gate(edit.gate).subject, {})[-index] = edit  # no request has such a seq
    bar_policy(graph, counters)  # a person may have been asked in the source
    return counters


def start(state: ThreadState, plan: Plan, budget: Budget, reason: str, *, by: Actor, authenticated: str) -> None:
    changeset, reason = state.changeset, checked_comment(reason, needed_for="A fork")
    state.thread.family = UUID(plan.family)
    root = lifecycle.begin(state, pack(plan.inputs), budget, by=by)
    claims = {name: getattr(plan, name) for name in _AS_PLANNED}
    # Without what points into the source's history. A fork's requests also get a new deadline.
    detached = partial(msgspec.structs.replace, place=INPUTS, expires_at=None, rejected_items=())
    edits = [detached(edit, unedited_ref=changeset.put_blob(values)) for edit, values in plan.edits]
    claims["edits"] = msgspec.to_builtins(edits)
    claims |= {"input_ref": state.thread.input_ref, "reason_ref": changeset.put_blob(reason)}
    statement = changeset.statement("fork", by, role="admin", authenticated=authenticated, **claims)
    changeset.append(Kind.THREAD_FORKED, by, {**claims, "envelope": sign(statement, state.keys())})

    root.state.counters = counters_at_start(claims, state.graph)
    if plan.node == START:
        go_on(state, root, "", by=by)
    else:
        because = Explanation(Code.FORKED_BY(str(by), plan.step, plan.source), reason)
        enter(state, root, plan.node, LABEL, because, rechecked=plan.rechecked, by=by)


def note_fork(source: ThreadState, plan: Plan, fork: UUID, *, by: Actor) -> None:
    """No branch changes, so the source may be running, or may have ended."""
    source.thread.family = UUID(plan.family)
    source.changeset.append(Kind.FORK_STARTED, by, {"fork": str(fork), "family": plan.family, "step": plan.step})


def performed(attempts: Iterable[StepRecord], in_doubt: Collection[tuple[UUID, str]]) -> list[StepRecord]:
    """The last attempt of each visit that has had its effect, or may have.

    `attempts` are those of effects, oldest first. `in_doubt` has the thread and place of each branch that is in doubt.
    """

    def may_have_acted(step: StepRecord) -> bool:
        if step.status == StepStatus.UNKNOWN:
            return code_of(step.reason) not in (Code.HELD_FORK, Code.HELD_UNDO)
        is_given_up = step.settled_as == Answer.GIVE_UP
        is_running_or_done = step.status in (StepStatus.RUNNING, StepStatus.COMPLETED)
        return is_running_or_done or is_given_up or (step.thread_id, step.place) in in_doubt

    return list(filter(may_have_acted, {(step.thread_id, step.place): step for step in attempts}.values()))


class Relative(NamedTuple):
    id: UUID
    is_abandoned: bool
    taken_over: Mapping[UUID, int]  # for each of its sources, the step before which that history is its own too
    performed: Sequence[StepRecord]  # by it, or by the threads below it


def reason_to_keep(effect: StepRecord, top: UUID, step: int, relatives: Iterable[Relative]) -> str | None:
    """Why the undo of `effect` must wait for a person. `step` is the step of `top` that led to the effect."""

    def is_same_effect(other: StepRecord) -> bool:
        # One of the two was held as a repeat, and was then found to have happened.
        was_found = not {other.settled_as, effect.settled_as}.isdisjoint((Answer.HAPPENED, Answer.PROBE))
        return was_found and other.node == effect.node and other.status == StepStatus.COMPLETED

    heirs = [
        str(each.id)
        for each in relatives
        if not each.is_abandoned and (step < each.taken_over.get(top, 0) or any(map(is_same_effect, each.performed)))
    ]
    return Code.HELD_UNDO(min(heirs), _digest(heirs)) if heirs else None


def comparable(
    steps: Iterable[StepRecord], flow_of: Mapping[UUID, str], flow: str, node: str, known: Collection[tuple[str, str]]
) -> list[StepRecord]:
    """The steps that may be this effect. Another version may have it in another flow, and under another name.

    `known` has the flow and name of each node that this thread's top can come to, in itself or in a child.
    """
    return [
        step
        for step in steps
        if flow_of[step.thread_id] == flow or step.node == node or (flow_of[step.thread_id], step.node) not in known
    ]


def reason_to_hold(
    graph: Graph, node: str, others: Iterable[StepRecord], taken_over: Mapping[UUID, int], visited: Collection[str]
) -> str | None:
    """Why the effect must wait for a person.

    `others` were performed by relatives. `taken_over` has, for each source, the step before which its history is this
    thread's too. `visited` are this thread's own nodes.
    """
    effect = graph.nodes[node]
    ahead = reach(graph, targets_on_success(effect), targets_on_success)

    def may_be_repeated(step: StepRecord) -> bool:
        if step.number < taken_over.get(step.thread_id, 0):
            # A loop repeats an effect on purpose. Without one, a newer version has moved or renamed it.
            return node not in ahead if step.node == node else step.node not in graph.nodes and step.kind == effect.kind
        if step.node == node or step.node not in graph.nodes or graph.may_run_same_tool(step.node, node):
            return True
        # An effect that this thread will not come to may be the same one, on another path.
        return step.kind == effect.kind and step.node not in ahead and step.node not in visited

    repeated = sorted(filter(may_be_repeated, others), key=lambda step: (step.started_at, step.thread_id, step.number))
    if not repeated:
        return None
    step = next((each for each in reversed(repeated) if each.node == node), repeated[-1])
    digest = _digest(f"{each.thread_id}/{each.number}" for each in repeated)
    return Code.HELD_FORK(step.node, step.number, str(step.thread_id), visit_key(step.thread_id, step.place), digest)


def _digest(causes: Iterable[str]) -> str:
    """A reason names one cause, and carries a digest of all. So a new cause makes it a new reason."""
    return digest_of(sorted(causes))[:16]


def unanswered(reasons: Iterable[str], visit: Visit) -> str | None:
    """An admin's answer covers just the reason that they were shown. A visit in doubt has already been held."""
    return None if visit.in_doubt else next((each for each in reasons if each not in visit.cleared_of), None)
