"""Working out what a gate opens on, from the state."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from pydantic_core import to_json

from workflow.definition.flow import Flow
from workflow.definition.graph import Graph
from workflow.definition.nodes import Gate
from workflow.definition.values import PolicyResult, Risk
from workflow.errors import Fatal, StateError
from workflow.rules import edits
from workflow.rules.jobs import Shown, Terms
from workflow.rules.manifest import Origin, RiskFigures
from workflow.rules.memory import Counters, Edit
from workflow.rules.patches import Fold, fold_before
from workflow.rules.words import CallStatus
from workflow.running.store import Store

MAX_QUORUM = 100


def terms_of(
    gate: Gate[Any], flow: Flow[Any], fold: Fold, store: Store, facts: dict[str, Any], counters: Counters
) -> Terms:
    spec = flow.graph.gate(gate.name)
    if spec.subject not in fold.values:
        raise StateError(f"its subject, the field `{spec.subject}`, was never set")
    unedited = [_without(edit, flow.graph, fold, store) for edit in counters.edits_of(spec.subject)]
    quorum = max(_quorum(gate, flow.state(values)) for values in [fold.values, *unedited])

    fields = [spec.subject, *spec.evidence]
    calls = store.calls_of({step for field in fields for step in fold.writers.get(field, ())})
    used = [call for call in calls if call.status in (CallStatus.COMPLETED, CallStatus.REUSED)]
    nodes = store.nodes_of({call.step for call in used})

    def shown(field: str) -> Shown:
        writers = set(fold.writers.get(field, ()))
        origins = tuple(
            Origin(
                node=nodes[call.step],
                step=call.step,
                call=call.number,
                kind=call.kind,
                name=call.name,
                version=call.version,
                source_digest=call.source_digest,
                model=call.model,
                stand_in=call.stand_in,
            )
            for call in used
            if call.step in writers
        )
        return Shown(field, to_json(fold.values[field]) if field in fold.values else None, origins)

    kept = edits.binding(flow.graph, counters, gate.name)
    return Terms(
        subject=shown(spec.subject),
        evidence=tuple(map(shown, spec.evidence)),
        quorum=quorum,
        risk=_risk(gate, flow.state(fold.values)),
        against_policy=_any_fails(flow, fold.values, fields)
        or any(_still_refused(each, flow, fold, store) for each in kept),
        facts=facts,
    )


def _quorum(gate: Gate[Any], state: Any) -> int:
    quorum = gate.quorum(state) if callable(gate.quorum) else gate.quorum
    if type(quorum) is not int or not 1 <= quorum <= MAX_QUORUM:
        raise Fatal(f"a quorum is a whole number from 1 to {MAX_QUORUM}, not {quorum!r}")
    return quorum


def _without(edit: Edit, graph: Graph, fold: Fold, store: Store) -> dict[str, Any]:
    """The state as it would be without the edit: with the subject, and what its recheck writes, as they were."""
    before = fold_before(edit.place, store.patches(edit.place)).values
    fields = {graph.gate(edit.gate).subject, *_rechecked(graph, edit.gate)}
    return fold.values | {field: before[field] for field in fields & before.keys()}


def _rechecked(graph: Graph, gate: str) -> tuple[str, ...]:
    recheck = graph.gate(gate).recheck
    return graph.nodes[recheck].writes if recheck else ()


def _still_refused(edit: Edit, flow: Flow[Any], fold: Fold, store: Store) -> bool:
    """A policy's refusal is lifted by the recheck, and never by the edit itself or by another gate's evidence."""
    if not edit.against_policy:
        return False
    gate = flow.graph.gate(edit.gate)
    if _any_fails(flow, fold.values, [gate.subject, *gate.evidence]):
        return True
    is_rechecked = gate.subject in _rechecked(flow.graph, edit.gate)
    return not is_rechecked and _any_fails(flow, _without(edit, flow.graph, fold, store), [gate.subject])


def _any_fails(flow: Flow[Any], values: dict[str, Any], fields: Sequence[str]) -> bool:
    state = flow.state(values)
    return any(_fails_policy(getattr(state, field)) for field in fields if field in values)


def _fails_policy(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_fails_policy, value))
    return isinstance(value, PolicyResult) and not value.allowed


def _risk(gate: Gate[Any], state: Any) -> RiskFigures | None:
    """None where the function fails or gives nonsense, which leaves the request to a person."""
    if gate.risk:
        with contextlib.suppress(Exception):
            given = gate.risk(state)
            # Made afresh, which checks the figures of whatever the function gave.
            risk = Risk(p_error=float(given.p_error), harm_usd=given.harm_usd, review_usd=given.review_usd)
            p_error = Decimal(str(risk.p_error))
            return RiskFigures(p_error=f"{p_error:f}", harm_usd=f"{risk.harm_usd:f}", review_usd=f"{risk.review_usd:f}")
    return None
