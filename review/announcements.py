"""Keeps requests and decisions in step with the engine's events, inside the transaction that writes them."""

from typing import Any

from django.db.models import QuerySet

from review import ranking, rounds
from review.claims import UNCLAIMED
from review.models import WITHDRAWN, Decision, Notice, Request
from review.notices.posting import post, post_unknown_effect
from review.wording import summary_and_search_text
from workflow.engine.definitions import graph_with
from workflow.rules.manifest import Manifest
from workflow.rules.records import EventRecord, ThreadRecord
from workflow.rules.words import Kind
from workflow.signals import announced
from workflow.signing.envelopes import unverified_statement


def listen() -> None:
    announced.connect(_opened, sender=Kind.GATE_OPENED)
    announced.connect(_answered, sender=Kind.GATE_VOTED)
    announced.connect(_answered, sender=Kind.GATE_DECIDED)
    announced.connect(_withdrawn, sender=Kind.GATE_WITHDRAWN)
    announced.connect(_erased, sender=Kind.THREAD_ERASED)
    announced.connect(post_unknown_effect, sender=Kind.EFFECT_UNKNOWN)


def _opened(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    manifest = Manifest.model_validate(event.data["manifest"])
    request = Request(
        thread_id=event.chain,
        seq=event.seq,
        step=manifest.step,
        place=manifest.place,
        follows=rounds.follows(manifest),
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
    Request.objects.filter(thread_id=event.chain).update(summary="", search_text="")


def _close(event: EventRecord, status: str) -> None:
    _request_of(event).update(status=status, closed_at=event.at, rises_at=None, **UNCLAIMED)


def _request_of(event: EventRecord) -> QuerySet[Request]:
    return Request.objects.filter(thread_id=event.chain, seq=event.data["opened"])
