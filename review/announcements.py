"""Keeps requests and decisions in step with the engine's events, inside the transaction that writes them."""

from typing import Any

from django.db.models import QuerySet

from review.models import WITHDRAWN, Decision, Request
from workflow.rules.manifest import Manifest
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind
from workflow.signals import announced
from workflow.signing.envelopes import unverified_statement


def listen() -> None:
    announced.connect(_opened, sender=Kind.GATE_OPENED)
    announced.connect(_answered, sender=Kind.GATE_VOTED)
    announced.connect(_answered, sender=Kind.GATE_DECIDED)
    announced.connect(_withdrawn, sender=Kind.GATE_WITHDRAWN)


def _opened(event: EventRecord, **_: Any) -> None:
    manifest = Manifest.model_validate(event.data["manifest"])
    Request.objects.create(
        thread_id=event.chain,
        seq=event.seq,
        step=manifest.step,
        flow=manifest.flow,
        gate=manifest.gate,
        role=manifest.role,
        manifest_data=event.data["manifest"],
        manifest_digest=event.data["digest"],
        opened_at=event.at,
    )


def _answered(event: EventRecord, **_: Any) -> None:
    envelope = event.data["envelope"]  # an expiry has none
    decision = Decision.objects.create(
        request=_request_of(event).get(),
        seq=event.seq,
        outcome=event.data["outcome"],
        final=event.kind == Kind.GATE_DECIDED,
        actor=event.actor,
        actor_name=event.actor_name,
        authenticated=unverified_statement(envelope)["authenticated"] if envelope else "",
        comment_ref=event.data["comment_ref"],
        decided_at=event.at,
    )
    if decision.final:
        _request_of(event).update(status=decision.outcome, closed_at=event.at)


def _withdrawn(event: EventRecord, **_: Any) -> None:
    _request_of(event).update(status=WITHDRAWN, closed_at=event.at)


def _request_of(event: EventRecord) -> QuerySet[Request]:
    return Request.objects.filter(thread_id=event.chain, seq=event.data["opened"])
