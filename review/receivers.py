"""Keeps requests and decisions in step with the engine's events, inside the transaction that writes them.

Keeps doubts, late results and alarms in step with the engine's events, inside the transaction that writes them.
"""

from typing import Any

from django.db.models import QuerySet

from review import evidence, ranking
from review.actions import UNCLAIMED
from review.evidence import summary_and_search_text
from review.models import WITHDRAWN, Alarm, Decision, LateResult, Notice, ReviewRequest, UnknownOutcome
from review.notifications import post, post_unknown_effect
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind
from workflow.machine.manifest import Manifest
from workflow.machine.state import ThreadRecord
from workflow.models import Step
from workflow.signals import event_recorded
from workflow.signing.envelopes import unverified_statement
from workflow.store.queries import graph_with


def connect_gate_receivers() -> None:
    event_recorded.connect(_opened, sender=Kind.GATE_OPENED)
    event_recorded.connect(_answered, sender=Kind.GATE_VOTED)
    event_recorded.connect(_answered, sender=Kind.GATE_DECIDED)
    event_recorded.connect(_withdrawn, sender=Kind.GATE_WITHDRAWN)
    event_recorded.connect(_erased, sender=Kind.THREAD_ERASED)
    event_recorded.connect(post_unknown_effect, sender=Kind.EFFECT_UNKNOWN)


def _opened(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    manifest = Manifest.model_validate(event.data["manifest"])
    request = ReviewRequest(
        thread_id=event.chain,
        seq=event.seq,
        step=manifest.step,
        place=manifest.place,
        follows=evidence.follows(manifest),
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
        request.bar(thread.started_by, *manifest.edited_by)
    request.rises_at = ranking.rises_at(event.at, request.expires_at)
    request.summary, request.search_text = summary_and_search_text(manifest)
    request.save(force_insert=True)
    post(Notice.Kind.OPENED, request, bulk=thread.bulk and request.follows is None)


def _answered(event: EventRecord, **_: Any) -> None:
    envelope = event.data["envelope"]  # an expiry has none
    statement = unverified_statement(envelope) if envelope else {"authenticated": ""}
    decision = Decision.objects.create(
        request=_request_of(event).get(),
        seq=event.seq,
        outcome=event.data["outcome"],
        final=event.kind == Kind.GATE_DECIDED,
        actor=event.actor,
        actor_name=event.actor_name,
        authenticated=statement["authenticated"],
        signed_in=statement.get("signed_in") or statement["authenticated"],
        comment_ref=event.data["comment_ref"],
        decided_at=event.at,
    )
    if decision.final:
        _close(event, decision.outcome)
    else:  # it now needs someone else
        decision.request.bar(event.actor)
        _request_of(event).update(barred=decision.request.barred, **UNCLAIMED)


def _withdrawn(event: EventRecord, **_: Any) -> None:
    _close(event, WITHDRAWN)


def _erased(event: EventRecord, **_: Any) -> None:
    ReviewRequest.objects.filter(thread_id=event.chain).update(summary="", search_text="")


def _close(event: EventRecord, status: str) -> None:
    _request_of(event).update(status=status, closed_at=event.at, rises_at=None, **UNCLAIMED)


def _request_of(event: EventRecord) -> QuerySet[ReviewRequest]:
    return ReviewRequest.objects.filter(thread_id=event.chain, seq=event.data["opened"])


def connect_effect_receivers() -> None:
    event_recorded.connect(_unknown, sender=Kind.EFFECT_UNKNOWN)
    event_recorded.connect(_probe_asked, sender=Kind.EFFECT_PROBE_ASKED)
    event_recorded.connect(_probed, sender=Kind.EFFECT_PROBED)
    event_recorded.connect(_settled, sender=Kind.EFFECT_SETTLED)
    event_recorded.connect(_late, sender=Kind.STEP_LATE)
    event_recorded.connect(_alarm, sender=Kind.EFFECT_ALARM)
    event_recorded.connect(_alarm_cleared, sender=Kind.EFFECT_ALARM_CLEARED)


def _unknown(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    has_probe = graph_with(thread.definition_id).nodes[event.data["node"]].limits.has_probe
    UnknownOutcome.objects.create(
        thread_id=event.chain,
        seq=event.seq,
        opened_at=event.at,
        probe="asked" if has_probe else "",
        probed_at=event.at if has_probe else None,
        **{name: event.data[name] for name in ("step", "node", "place", "key", "approvals")},
    )


def _probe_asked(event: EventRecord, **_: Any) -> None:
    _doubt_of(event).update(probe="asked", probed_at=event.at, probe_error_ref=None)


def _probed(event: EventRecord, **_: Any) -> None:
    _doubt_of(event).update(probe=event.data["found"], probed_at=event.at, probe_error_ref=event.data["error_ref"])


def _settled(event: EventRecord, **_: Any) -> None:
    envelope = event.data.get("envelope")  # a probe's finding has none
    _doubt_of(event).update(
        answer=event.data["answer"],
        actor=event.actor,
        actor_name=event.actor_name,
        authenticated=unverified_statement(envelope)["authenticated"] if envelope else "",
        reason_ref=event.data.get("reason_ref"),
        settled_at=event.at,
    )


def _late(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    if graph_with(thread.definition_id).nodes[event.data["node"]].is_effect:
        LateResult.objects.create(
            thread_id=event.chain,
            seq=event.seq,
            arrived_at=event.at,
            **{name: event.data[name] for name in ("step", "place", "succeeded", "output_ref", "error_ref")},
        )


def _alarm(event: EventRecord, **_: Any) -> None:
    step = Step.objects.get(thread_id=event.chain, number=event.data["step"])
    answered = UnknownOutcome.objects.filter(thread_id=event.chain, place=step.place, answer=event.data["after"])
    doubt = answered.filter(step__gte=step.number).earliest("seq")
    Alarm.objects.create(doubt=doubt, seq=event.seq, raised_at=event.at)


def _alarm_cleared(event: EventRecord, **_: Any) -> None:
    Alarm.objects.filter(doubt__thread_id=event.chain, seq=event.data["alarm"]).update(
        cleared_by_name=event.actor_name, reason_ref=event.data["reason_ref"], cleared_at=event.at
    )


def _doubt_of(event: EventRecord) -> QuerySet[UnknownOutcome]:
    return UnknownOutcome.objects.filter(thread_id=event.chain, seq=event.data["held"])
