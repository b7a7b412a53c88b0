"""Making a case of what a thread recorded."""

from collections.abc import Iterator
from decimal import ROUND_UP, Decimal
from typing import Any

from audit.evals.case import Arrival, Case, Ceilings, Decision, Effect, Expected
from audit.evals.oversight import unreviewed_effects
from audit.evals.shapes import citations_in, essentials_of, policies_in
from workflow.definition.graph import EFFECTS, Graph, NodeKind
from workflow.definition.stored_json import plain
from workflow.definition.values import Budget
from workflow.errors import Refused
from workflow.money import from_nanos
from workflow.rules.actors import Actor
from workflow.rules.words import CallStatus, Kind, Outcome, Status, StepStatus
from workflow.simulation.recordings import Raised, RecordedCall, recorded, was_answered
from workflow.simulation.transcript import Transcript, budget_of

AT_REST = (Status.COMPLETED, Status.FAILED, Status.REVIEW, Status.EVENT)
CORRECTIONS = (Outcome.REJECTED, Outcome.EDITED)
HEADROOM = Decimal("1.5")  # of the cost envelope, over what the thread spent


def case_from(
    transcript: Transcript, graph: Graph, *, name: str, usual_budget: Budget | None, correction: bool
) -> Case:
    """A `correction` ends where a reviewer first rejected or edited, and wants a better draft."""
    thread = transcript.thread
    decisions = list(_decisions(transcript))
    if not correction and thread.status not in AT_REST:
        raise Refused(f"This thread is {thread.status.replace('_', ' ')}, so it has no outcome for a case to expect.")
    effects = unreviewed_effects(transcript)
    expected = _envelope(transcript) | {"unreviewed": sorted({each.node for each in effects if each.objection is None})}
    more: dict[str, Any] = {}
    if correction:
        at = next((index for index, each in enumerate(decisions) if each.outcome in CORRECTIONS), None)
        if at is None:
            raise Refused("No reviewer has rejected or edited anything in this thread.")
        decisions, fix = decisions[:at], decisions[at]
        field = graph.gate(fix.gate).subject
        wanted = essentials_of(fix.edit)
        expected |= {"not_state": {field: fix.subject}, "state": {} if wanted is None else {field: wanted}}
        more["reference"] = {"outcome": fix.outcome, "draft": fix.subject, "edit": fix.edit, "comment": fix.comment}
    else:
        values = plain(transcript.values())
        drafts = [graph.gate(node).subject for node in thread.current_nodes if graph.is_gate(node) and not decisions]
        state = {
            name: kept for name in (*thread.facts, *drafts) if (kept := essentials_of(values.get(name))) is not None
        }
        expected |= {"status": thread.status, "state": state, "path": transcript.path(), "cites": citations_in(values)}
    budget = budget_of(
        {"nanos": thread.budget_nanos, "tokens": thread.budget_tokens, "tool_calls": thread.budget_tool_calls}
    )
    if budget != usual_budget:
        more["budget"] = Ceilings(usd=budget.usd, tokens=budget.tokens, tool_calls=budget.tool_calls)
    return Case(
        name=name,
        flow=thread.flow,
        thread=thread.id,
        input={field: plain(value) for _, field, value in transcript.inputs() if field in graph.inputs},
        calls=list(_calls(transcript)),
        decisions=decisions,
        effects=list(_effects(transcript)),
        arrivals=list(_arrivals(transcript)),
        policy_flags=_flags(transcript),
        expect=Expected(**expected),
        **more,
    )


def _envelope(transcript: Transcript) -> dict[str, Any]:
    thread = transcript.thread
    steps = transcript.steps.values()
    # A run makes none of the calls that effects made.
    tool_calls: dict[str, Any] = {"max_tool_calls": sum(step.tool_calls for step in steps if step.kind not in EFFECTS)}
    if thread.unpriced_calls:
        return tool_calls | {"max_tokens": int((thread.input_tokens + thread.output_tokens) * HEADROOM)}
    return tool_calls | {"max_usd": (from_nanos(thread.cost_nanos) * HEADROOM).quantize(Decimal("1e-6"), ROUND_UP)}


def _calls(transcript: Transcript) -> Iterator[RecordedCall]:
    """Those of each visit's last attempt. A case is about the flow, not about the outages of that day."""
    last = {step.number for step in transcript.visits().values() if step.kind not in EFFECTS}
    for call in (call for call in transcript.calls.values() if call.step in last):
        if call.status == CallStatus.REUSED and call.reused_from:
            yield recorded(transcript, transcript.calls[call.reused_from])
        elif was_answered(call):
            yield recorded(transcript, call)


def _decisions(transcript: Transcript) -> Iterator[Decision]:
    voters: dict[int, list[str]] = {}
    for event in (event for event in transcript.events if event.kind in (Kind.GATE_VOTED, Kind.GATE_DECIDED)):
        opened = event.data["opened"]
        outcome = Outcome(event.data["outcome"])
        voters.setdefault(opened, []).append(event.actor_name)
        if event.kind == Kind.GATE_DECIDED and (Actor(event.actor).is_person or outcome == Outcome.EXPIRED):
            manifest = transcript.manifest(opened)
            subject = plain(transcript.json(manifest.subject.ref))
            written = transcript.changes(transcript.steps[manifest.step])
            yield Decision(
                gate=manifest.gate,
                outcome=outcome,
                by=voters[opened] if outcome == Outcome.APPROVED else [event.actor_name],
                comment=transcript.text(event.data["comment_ref"]),
                subject=subject,
                against_policy=manifest.against_policy,
                edit=plain(written[0].value) if outcome == Outcome.EDITED else None,
                essentials=essentials_of(subject) if outcome == Outcome.APPROVED else None,
            )


def _effects(transcript: Transcript) -> Iterator[Effect]:
    for step in (step for step in transcript.visits().values() if step.kind in EFFECTS):
        if step.status == StepStatus.COMPLETED:
            yield Effect.model_validate({"node": step.node, "changes": transcript.changes(step)})
        elif step.status == StepStatus.FAILED:
            yield Effect(node=step.node, error=Raised(type="NotPerformed", message=transcript.error(step)))


def _arrivals(transcript: Transcript) -> Iterator[Arrival]:
    for step in transcript.visits().values():
        if step.kind == NodeKind.WAIT and step.status == StepStatus.COMPLETED:
            brought = transcript.changes(step)
            yield (
                Arrival(wait=step.node, value=plain(brought[0].value[0]))
                if brought
                else Arrival(wait=step.node, timed_out=True)
            )


def _flags(transcript: Transcript) -> list[str]:
    """Those that the first reviewer saw; where there was none, those that the thread ended with."""
    opened = next((event.seq for event in transcript.events if event.kind == Kind.GATE_OPENED), None)
    shown = (
        [transcript.json(each.ref) for each in transcript.manifest(opened).evidence] if opened else transcript.values()
    )
    return list(dict.fromkeys(flag for policy in policies_in(shown) for flag in policy["flags"]))
