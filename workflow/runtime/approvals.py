"""Builds what a gate shows when it opens, and verifies approvals just before a guarded effect runs.

Verification uses signatures and digests. It does not trust the rows that refer to them.
"""

import logging
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from enum import Enum
from typing import Any, cast

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from workflow.definition.graph import Graph
from workflow.definition.nodes import Gate
from workflow.definition.stored_json import Json
from workflow.definition.values import PolicyResult, Risk
from workflow.errors import Fatal, StateError, Unverified
from workflow.machine import gates, patches
from workflow.machine.chain import EventRecord, event_hash
from workflow.machine.enums import POLICY, CallStatus, Kind, Outcome, one_line
from workflow.machine.estimates import AGAINST_POLICY, GUESS, HARM, Estimate
from workflow.machine.items import ItemChanges
from workflow.machine.manifest import Manifest, Origin, RiskFigures
from workflow.machine.state import CallRecord, Counters, Edit, GateResult
from workflow.machine.steps import GateInput, Job, Shown
from workflow.runtime.flow import NAME, Flow
from workflow.runtime.folds import VisitState
from workflow.runtime.store import Store
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.passkeys import check_statement

MAX_QUORUM = 100
MAX_TITLE_LENGTH = 200
MAX_DESCRIPTION_LENGTH = 300
_EVENT_KINDS = (Kind.GATE_OPENED, Kind.GATE_VOTED, Kind.GATE_DECIDED)

logger = logging.getLogger("vidima.runtime")


def gate_input(
    gate: Gate[Any], flow: Flow[Any], fold: VisitState, store: Store, facts: dict[str, Any], counters: Counters
) -> GateInput:
    spec = flow.graph.gate(gate.name)
    if spec.subject not in fold:
        raise StateError(f"its subject, the field `{spec.subject}`, was never set")
    earlier = [_without_edit(edit, flow.graph, fold, store) for edit in counters.edits_of(spec.subject)]
    quorum = max(quorum_for(gate, flow.state(values)) for values in [fold, *earlier])

    fields = [spec.subject, *spec.evidence]
    calls = store.calls_of({step for field in fields for step in fold.writers(field)})
    used = [call for call in calls if call.status in (CallStatus.COMPLETED, CallStatus.REUSED)]
    nodes = store.nodes_of({call.step for call in used})

    def shown(field: str) -> Shown:
        writers = set(fold.writers(field))
        origins = _origins([call for call in used if call.step in writers], nodes)
        return Shown(field, to_json(fold[field]) if field in fold else None, origins)

    kept = gates.binding(flow.graph, counters, gate.name)
    against_policy = _any_fails(flow, fold, fields) or any(_still_refused(each, flow, fold, store) for each in kept)
    risk, estimate = _risk(gate, flow.state(fold)), None
    if risk and spec.learn_risk:
        own = {GUESS: risk.p_error, HARM: float(risk.harm_usd), AGAINST_POLICY: against_policy}
        estimate = store.estimate(flow.name, gate.name, risk.signals | own)
    return GateInput(
        subject=shown(spec.subject),
        evidence=tuple(map(shown, spec.evidence)),
        quorum=quorum,
        risk=_figures(risk, estimate) if risk else None,
        estimate=estimate,
        against_policy=against_policy,
        facts=facts,
        role=spec.role or role_for(gate, flow.state(fold)),
        title=_title(gate, flow.state(fold)),
        descriptions={
            effect.name: one_line(flow.nodes[effect.name].description, MAX_DESCRIPTION_LENGTH)
            for effect in flow.graph.unlocked_by(gate.name)
        },
    )


def _origins(calls: Iterable[CallRecord], nodes: Mapping[int, str]) -> tuple[Origin, ...]:
    """One for each kind of call, since an agent's transcript comes from a call on every turn."""
    alike: dict[tuple[object, ...], list[CallRecord]] = {}
    for call in calls:
        kind = (nodes[call.step], call.kind, call.name, call.version, call.source_digest, call.model, call.stand_in)
        alike.setdefault(kind, []).append(call)
    return tuple(
        Origin(
            node=nodes[first.step],
            step=first.step,
            call=first.number,
            kind=first.kind,
            name=first.name,
            version=first.version,
            source_digest=first.source_digest,
            model=first.model,
            stand_in=first.stand_in,
            later_calls=tuple(call.number for call in later),
        )
        for first, *later in alike.values()
    )


def quorum_for(gate: Gate[Any], state: Any) -> int:
    quorum = gate.quorum(state) if callable(gate.quorum) else gate.quorum
    if type(quorum) is not int or not 1 <= quorum <= MAX_QUORUM:
        raise Fatal(f"a quorum is a whole number from 1 to {MAX_QUORUM}, not {quorum!r}")
    return quorum


def role_for(gate: Gate[Any], state: Any) -> str:
    assert gate.role is not None
    role = gate.role(state)
    name = role.value if isinstance(role, Enum) else role
    if not (isinstance(name, str) and NAME.fullmatch(name)):
        raise Fatal(f"a role is a name of up to 100 letters, digits, `_`, `-` and `.`, not {role!r}")
    return name


def _title(gate: Gate[Any], state: Any) -> str:
    """Empty if the function fails. The request then has the default title."""
    try:
        return one_line(gate.title(state), MAX_TITLE_LENGTH) if gate.title else ""
    except Exception as error:
        logger.warning("The title function of %s failed (%s).", gate.name, type(error).__name__)
        return ""


def _without_edit(edit: Edit, graph: Graph, fold: VisitState, store: Store) -> Mapping[str, Json]:
    return ChainMap(unedited(edit, graph, fold.moves, store.blob, lambda: fold.before(edit.place)), cast(Any, fold))


def unedited(
    edit: Edit,
    graph: Graph,
    moves: Sequence[patches.Move],
    blob: Callable[[str], bytes],
    state_before: Callable[[], Mapping[str, Json]],
) -> dict[str, Json]:
    """The subject, and what its recheck writes, as they were before the edit."""
    if edit.unedited_ref:
        return dict(from_json(blob(edit.unedited_ref)))
    before, fields = state_before(), {graph.gate(edit.gate).subject, *_rechecked(graph, edit.gate)}
    fields -= patches.moved_since(moves, edit.place)  # a patch can reopen a request from before a move
    return {field: before[field] for field in fields if field in before}


def _rechecked(graph: Graph, gate: str) -> tuple[str, ...]:
    recheck = graph.gate(gate).recheck
    return graph.nodes[recheck].writes if recheck else ()


def _still_refused(edit: Edit, flow: Flow[Any], fold: VisitState, store: Store) -> bool:
    """A policy's refusal is lifted by the recheck, and never by the edit itself or by another gate's evidence."""
    if not edit.against_policy:
        return False
    gate = flow.graph.gate(edit.gate)
    if _any_fails(flow, fold, [gate.subject, *gate.evidence]):
        return True
    is_rechecked = gate.subject in _rechecked(flow.graph, edit.gate)
    return not is_rechecked and _any_fails(flow, _without_edit(edit, flow.graph, fold, store), [gate.subject])


def _any_fails(flow: Flow[Any], values: Mapping[str, Json], fields: Sequence[str]) -> bool:
    state = flow.state(values)
    return any(_fails_policy(getattr(state, field)) for field in fields if field in values)


def _fails_policy(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_fails_policy, value))
    return isinstance(value, PolicyResult) and not value.allowed


def _risk(gate: Gate[Any], state: Any) -> Risk | None:
    """None if the function fails or returns invalid figures. A person then decides the request."""
    if gate.risk is None:
        return None
    try:
        given = gate.risk(state)
        # A new Risk validates the figures, whatever type the function returned.
        signals = getattr(given, "signals", None)
        return Risk(p_error=float(given.p_error), harm_usd=given.harm_usd, review_usd=given.review_usd, signals=signals)
    except Exception as error:
        logger.warning("The risk function of %s failed (%s), so a person decides.", gate.name, type(error).__name__)
        return None


def _figures(risk: Risk, estimate: Estimate | None) -> RiskFigures:
    return RiskFigures(
        p_error=estimate.p_error if estimate and estimate.fit else f"{Decimal(str(risk.p_error)):f}",
        harm_usd=f"{risk.harm_usd:f}",
        review_usd=f"{risk.review_usd:f}",
        fit=estimate.fit if estimate else None,
    )


@dataclass(frozen=True)
class Unlocked:
    subject: str
    values: dict[str, Json]  # inputs, subject and evidence, as they were approved
    covered: set[str]
    by: list[str]


def unlock(store: Store, graph: Graph, job: Job, state: VisitState) -> Unlocked:
    """Raises `Unverified` unless this visit was approved, on the subject that the state holds now."""
    held = gates.held(job.state, job.node, job.place)
    if not held:
        raise Unverified("it has no approval")
    seqs = {seq for result in held.values() for seq in (result.opened, *(vote.seq for vote in result.votes))}
    before_votes = {vote.seq - back for result in held.values() for vote in result.votes[-1:] for back in (1, 2)}
    fetched = {event.seq: event for event in store.events_at(seqs | before_votes)}
    events = {seq: event for seq, event in fetched.items() if event.kind in _EVENT_KINDS}
    _check_moves(store, graph, job)
    inputs = set(graph.inputs)
    values = {field: value for _, field, value in state.inputs() if field in inputs}
    covered, differing, statements, subject = set(inputs), set[str](), [], ""
    for gate, result in sorted(held.items(), key=lambda pair: pair[1].opened):
        manifest, digest = _manifest(events, result, gate, graph, job)
        statements += (approvals := _approvals(store, events, result, manifest, digest, graph))
        # A request in a map may have opened thousands of events before it was approved.
        since = result.votes[-1].seq if _was_signed_at(result.votes[-1].seq, approvals[-1], fetched) else result.opened
        _check_unused(store.starts_with_approval(result.opened, after=since), result, job)
        subject = manifest.subject.field
        items = (*manifest.evidence, manifest.subject)
        shown = {item.field: from_json(store.blob(item.ref)) for item in items if item.ref}
        differing |= {name for name in shown.keys() & values if to_json(shown[name]) != to_json(values[name])}
        covered |= {item.field for item in items}
        values |= shown
        if claim := next((each["items"] for each in approvals if "items" in each), None):
            if len(approvals) > 1 or not graph.gate(gate).per_item:
                raise Unverified(f"the approvals at {gate} are not all for the same items")
            values[subject] = ItemChanges.of(claim, store.blob).apply(values[subject])
        if subject not in state or to_json(state[subject]) != to_json(values[subject]):
            raise Unverified(f"`{subject}` is no longer what was approved at {gate}")

    people = [statement["actor"] for statement in statements if statement["actor"] != POLICY.id]
    if len(set(people)) < len(people):
        raise Unverified("one person gave two of its approvals")
    # Evidence that changed between two gates has no value that all approved, so the effect does not get it.
    differing.discard(subject)  # which each gate's check above has covered
    if needed := sorted(differing.intersection(job.node.reads or ())):
        raise Unverified(f"its gates did not all show the same `{needed[0]}`")
    values, covered = {name: value for name, value in values.items() if name not in differing}, covered - differing
    return Unlocked(subject, values, covered, [each["actor_name"] or each["actor"] for each in statements])


def _check_moves(store: Store, graph: Graph, job: Job) -> None:
    """The thread's list of moves must be as it was signed, and lead to this graph without a gap."""
    if not job.moves:
        return
    events = {event.seq: event for event in store.events_at([move.seq for move in job.moves])}
    trusted, leads_to = store.keys().trusted, graph.fingerprint
    for move in reversed(job.moves):
        envelope = events[move.seq].data.get("envelope") if move.seq in events else None
        statement = verified_statement(envelope or {}, trusted)
        is_its_own = (statement["type"], statement["chain"]) == ("move", str(job.thread_id))
        if not is_its_own or patches.Move.of(move.seq, statement) != move or move.fingerprint != leads_to:
            raise Unverified("a move of its thread is not what was signed")
        leads_to = move.from_fingerprint


def _manifest(
    events: Mapping[int, EventRecord], result: GateResult, gate: str, graph: Graph, job: Job
) -> tuple[Manifest, str]:
    try:
        data = events[result.opened].data["manifest"]
        manifest = Manifest.model_validate(data)
    except (KeyError, ValidationError):
        raise Unverified(f"the manifest of {gate} is missing or malformed") from None
    earlier = [move for move in job.moves if move.seq < result.opened]
    later = job.moves[len(earlier) :]
    if any(gate not in move.carried for move in later):
        raise Unverified(f"the approval at {gate} was given before a move that changed what it covered")
    fingerprint = later[0].from_fingerprint if later else graph.fingerprint
    expected = (str(job.thread_id), fingerprint, gate, patches.current_inputs(job.input_ref, earlier))
    if (manifest.thread, manifest.fingerprint, manifest.gate, manifest.inputs_ref) != expected:
        raise Unverified(f"the approval at {gate} was given for another thread, gate or input")
    if not patches.precedes(manifest.place, job.place):
        raise Unverified(f"the approval at {gate} was given in another branch")
    return manifest, digest_of(data)


def _approvals(
    store: Store, events: Mapping[int, EventRecord], result: GateResult, manifest: Manifest, digest: str, graph: Graph
) -> list[Statement]:
    trusted, statements = store.keys().trusted, []
    for vote in result.votes:
        if vote.seq not in events or not events[vote.seq].data.get("envelope"):
            raise Unverified(f"an approval at {manifest.gate} has no signature")
        statement = verified_statement(events[vote.seq].data["envelope"], trusted)
        if (statement["type"], statement.get("manifest"), statement.get("outcome")) != (
            "decision",
            digest,
            Outcome.APPROVED,
        ):
            raise Unverified(f"what was signed at {manifest.gate} is not an approval of this subject")
        if statement["actor"] == POLICY.id and not graph.gate(manifest.gate).auto_approve_low_risk:
            raise Unverified(f"{manifest.gate} needs a person's approval")
        if check_statement(statement) is None and (manifest.passkey or graph.gate(manifest.gate).passkey):
            raise Unverified(f"an approval at {manifest.gate} was not signed with a passkey")
        statements.append(statement)
    if len({statement["actor"] for statement in statements}) < manifest.quorum:
        raise Unverified(f"{manifest.gate} has fewer than the {manifest.quorum} approvals that it needs")
    return statements


def _was_signed_at(seq: int, statement: Statement, events: Mapping[int, EventRecord]) -> bool:
    """It signs the hash of the event before it, which covers that event's seq. A later copy of it does not pass."""
    if not (last := events.get(seq - 1)) or not (earlier := events.get(seq - 2)):
        return False
    link = {name: getattr(last, name) for name in ("chain", "seq", "kind", "at", "actor", "actor_name", "data")}
    return bool(statement["head"] == event_hash(**link, previous=earlier.hash))


def _check_unused(events: Iterable[EventRecord], result: GateResult, job: Job) -> None:
    for data in (event.data for event in events):
        earlier_visit = data["place"] != job.place and data["number"] < (job.step or 0)
        if earlier_visit and data["node"] == job.node.name and result.opened in data["approvals"]:
            raise Unverified("its approval was already used by an earlier visit")
