"""The review app's rows that follow from what a worker or the sweeper did. Each is written with the thread's commit.

The rows for a person's answer are written by `review.actions` and `review.reconcile.actions`.
"""

from typing import Any

from django.db.models import QuerySet, Subquery

from review import evidence, ranking
from review.actions import UNCLAIMED, decision_from
from review.learning import prediction_for
from review.models import WITHDRAWN, Alarm, LateResult, Notice, ReviewRequest, UnknownOutcome
from workflow.definition.graph import EFFECTS
from workflow.machine.chain import EventRecord
from workflow.machine.enums import POLICY, SWEEPER, Answer, Kind
from workflow.machine.manifest import Manifest
from workflow.machine.patches import path_of
from workflow.machine.state import Changeset, ThreadRecord, Write
from workflow.models import Step
from workflow.signals import event_recorded
from workflow.store.queries import graph_with
from workflow.store.sql import insert, update
from workflow.web.permissions import ADMIN


def connect() -> None:
    event_recorded.connect(_open_request, sender=Kind.GATE_OPENED)
    event_recorded.connect(_decide_without_person, sender=Kind.GATE_DECIDED)
    event_recorded.connect(_withdraw_request, sender=Kind.GATE_WITHDRAWN)
    event_recorded.connect(_open_unknown_outcome, sender=Kind.EFFECT_UNKNOWN)
    event_recorded.connect(_record_probe, sender=Kind.EFFECT_PROBED)
    event_recorded.connect(_settle_by_probe, sender=Kind.EFFECT_SETTLED)
    event_recorded.connect(_record_late_result, sender=Kind.STEP_LATE)
    event_recorded.connect(_raise_alarm, sender=Kind.EFFECT_ALARM)


def _open_request(event: EventRecord, thread: ThreadRecord, changeset: Changeset, **_: Any) -> None:
    manifest = Manifest.model_validate(event.data["manifest"])
    branch = changeset.branches.get(path_of(manifest.place))  # gone if a policy has approved, and it has ended
    counters = branch.state.counters if branch else None
    # This spares each item of a map a search through the requests of all the others.
    is_first = counters and manifest.visit == 1 and not (counters.decisions or counters.gate_results or thread.moves)
    request = ReviewRequest(
        thread_id=event.chain,
        seq=event.seq,
        step=manifest.step,
        place=manifest.place,
        follows=None if is_first else evidence.follows(manifest),
        flow=manifest.flow,
        gate=manifest.gate,
        role=manifest.role,
        manifest_data=event.data["manifest"],
        manifest_digest=event.data["digest"],
        opened_at=event.at,
        rank=ranking.rank_of(manifest.risk, event.at),
        against_policy=manifest.against_policy,
        spot_check=manifest.spot_check,
        p_error=float(manifest.risk.p_error) if manifest.risk and not manifest.edited_by else None,
    )
    if manifest.independent or graph_with(thread.definition_id).gate(manifest.gate).independent:
        request.bar(thread.started_by, *manifest.edited_by, *(counters.starters if counters else ()))
    request.rises_at = ranking.rises_at(event.at, request.expires_at)
    subject = changeset.contents.get(manifest.subject.ref or "")
    title = next((blob.body.decode() for blob in changeset.blobs if blob.digest == manifest.title_ref), "")
    request.summary, request.search_text = evidence.summary_and_search_text(manifest, subject, title)
    notice = Notice(
        kind=Notice.Kind.OPENED,
        role=request.role,
        thread_id=event.chain,
        request_id=request.id,
        bulk=thread.bulk and request.follows is None,
        created_at=event.at,
    )
    changeset.writes += [insert(request), insert(notice)]
    if prediction := prediction_for(request):
        changeset.writes.append(insert(prediction))


def _decide_without_person(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    """An expiry, or an approval by policy."""
    if event.actor in (SWEEPER.id, POLICY.id):
        # A subquery, because a policy approves a request in the commit that opens it.
        decision = decision_from(event, Subquery(_request_of(event).values("id")))
        changeset.writes += [insert(decision), _close_request(event, decision.outcome)]


def _withdraw_request(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    changeset.writes.append(_close_request(event, WITHDRAWN))


def _close_request(event: EventRecord, status: str) -> Write:
    return update(_request_of(event), status=status, closed_at=event.at, rises_at=None, **UNCLAIMED)


def _request_of(event: EventRecord) -> QuerySet[ReviewRequest]:
    return ReviewRequest.objects.filter(thread_id=event.chain, seq=event.data["opened"])


def _open_unknown_outcome(event: EventRecord, thread: ThreadRecord, changeset: Changeset, **_: Any) -> None:
    has_probe = graph_with(thread.definition_id).nodes[event.data["node"]].limits.has_probe
    unknown = UnknownOutcome(
        thread_id=event.chain,
        seq=event.seq,
        opened_at=event.at,
        probe="asked" if has_probe else "",
        probed_at=event.at if has_probe else None,
        **{name: event.data[name] for name in ("step", "node", "place", "key", "approvals")},
    )
    notice = Notice(kind=Notice.Kind.UNKNOWN_EFFECT, role=ADMIN, thread_id=event.chain, created_at=event.at)
    changeset.writes += [insert(unknown), insert(notice)]


def _record_probe(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    finding = {"probe": event.data["found"], "probed_at": event.at, "probe_error_ref": event.data["error_ref"]}
    changeset.writes.append(update(_unknown_outcome_of(event), **finding))


def _settle_by_probe(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    if event.data["answer"] == Answer.PROBE:
        changeset.writes.append(
            update(_unknown_outcome_of(event), answer=Answer.PROBE, actor=event.actor, settled_at=event.at)
        )


def _record_late_result(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    if Step.objects.filter(thread_id=event.chain, number=event.data["step"], kind__in=EFFECTS).exists():
        result = {name: event.data[name] for name in ("step", "place", "succeeded", "output_ref", "error_ref")}
        changeset.writes.append(insert(LateResult(thread_id=event.chain, seq=event.seq, arrived_at=event.at, **result)))


def _raise_alarm(event: EventRecord, changeset: Changeset, **_: Any) -> None:
    step = Step.objects.get(thread_id=event.chain, number=event.data["step"])
    answered = UnknownOutcome.objects.filter(thread_id=event.chain, place=step.place, answer=event.data["after"])
    contradicted = answered.filter(step__gte=step.number).earliest("seq")
    changeset.writes.append(insert(Alarm(doubt=contradicted, seq=event.seq, raised_at=event.at)))


def _unknown_outcome_of(event: EventRecord) -> QuerySet[UnknownOutcome]:
    return UnknownOutcome.objects.filter(thread_id=event.chain, seq=event.data["held"])
