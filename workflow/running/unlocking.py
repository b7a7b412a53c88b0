"""The check just before a guarded effect. It rests on signatures and digests, not on the rows that point at them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from pydantic import ValidationError
from pydantic_core import from_json, to_json

from workflow.definition.graph import Graph
from workflow.definition.stored_json import Json
from workflow.errors import Unverified
from workflow.rules import approvals, places
from workflow.rules.actors import POLICY
from workflow.rules.jobs import Job
from workflow.rules.manifest import Manifest
from workflow.rules.memory import Verdict
from workflow.rules.patches import unpack
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind, Outcome
from workflow.running.store import Store
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.passkeys import check_statement

KINDS = (Kind.GATE_OPENED, Kind.GATE_VOTED, Kind.GATE_DECIDED, Kind.STEP_STARTED)


@dataclass(frozen=True)
class Unlocked:
    subject: str
    values: dict[str, Json]  # inputs, subject and evidence, as they were approved
    covered: set[str]
    by: list[str]


def unlock(store: Store, graph: Graph, job: Job, state: Mapping[str, Json]) -> Unlocked:
    """Raises `Unverified` unless this very visit was approved, on the subject that the state holds now."""
    held = approvals.held(job.memory, job.node, job.place)
    if not held:
        raise Unverified("it has no approval")
    events = {event.seq: event for event in store.events(KINDS)}
    inputs = set(graph.inputs)
    values = {field: value for _, field, value in unpack(store.blob(job.input_ref)) if field in inputs}
    covered, statements, subject = set(inputs), [], ""
    for gate, verdict in sorted(held.items(), key=lambda pair: pair[1].opened):
        manifest, digest = _manifest(events, verdict, gate, graph, job)
        statements += _approvals(store, events, verdict, manifest, digest, graph)
        _check_unused(events.values(), verdict, job)
        subject = manifest.subject.field
        for exhibit in (*manifest.evidence, manifest.subject):
            covered.add(exhibit.field)
            if exhibit.ref:
                values[exhibit.field] = from_json(store.blob(exhibit.ref))
        if subject not in state or to_json(state[subject]) != to_json(values[subject]):
            raise Unverified(f"`{subject}` is no longer what was approved at {gate}")

    people = [statement["actor"] for statement in statements if statement["actor"] != POLICY.id]
    if len(set(people)) < len(people):
        raise Unverified("one person gave two of its approvals")
    return Unlocked(subject, values, covered, [each["actor_name"] or each["actor"] for each in statements])


def _manifest(
    events: Mapping[int, EventRecord], verdict: Verdict, gate: str, graph: Graph, job: Job
) -> tuple[Manifest, str]:
    try:
        data = events[verdict.opened].data["manifest"]
        manifest = Manifest.model_validate(data)
    except (KeyError, ValidationError):
        raise Unverified(f"the manifest of {gate} is missing or malformed") from None
    expected = (str(job.thread_id), graph.fingerprint, gate, job.input_ref)
    if (manifest.thread, manifest.fingerprint, manifest.gate, manifest.inputs_ref) != expected:
        raise Unverified(f"the approval at {gate} was given for another thread, gate or input")
    if not places.precedes(manifest.place, job.place):
        raise Unverified(f"the approval at {gate} was given in another branch")
    return manifest, digest_of(data)


def _approvals(
    store: Store, events: Mapping[int, EventRecord], verdict: Verdict, manifest: Manifest, digest: str, graph: Graph
) -> list[Statement]:
    trusted, statements = store.keys().trusted, []
    for vote in verdict.votes:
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


def _check_unused(events: Iterable[EventRecord], verdict: Verdict, job: Job) -> None:
    for data in (event.data for event in events if event.kind == Kind.STEP_STARTED):
        earlier_visit = data["place"] != job.place and data["number"] < (job.step or 0)
        if earlier_visit and data["node"] == job.node.name and verdict.opened in data["approvals"]:
            raise Unverified("its approval was already used by an earlier visit")
