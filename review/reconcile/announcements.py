"""Keeps doubts, late results and alarms in step with the engine's events, inside the transaction that writes them."""

from typing import Any

from django.db.models import QuerySet

from review.reconcile.models import Alarm, Doubt, LateResult
from workflow.engine.definitions import graph_with
from workflow.models import Step
from workflow.rules.records import EventRecord, ThreadRecord
from workflow.rules.words import Kind
from workflow.signals import announced
from workflow.signing.envelopes import unverified_statement


def listen() -> None:
    announced.connect(_unknown, sender=Kind.EFFECT_UNKNOWN)
    announced.connect(_probe_asked, sender=Kind.EFFECT_PROBE_ASKED)
    announced.connect(_probed, sender=Kind.EFFECT_PROBED)
    announced.connect(_settled, sender=Kind.EFFECT_SETTLED)
    announced.connect(_late, sender=Kind.STEP_LATE)
    announced.connect(_alarm, sender=Kind.EFFECT_ALARM)
    announced.connect(_alarm_cleared, sender=Kind.EFFECT_ALARM_CLEARED)


def _unknown(event: EventRecord, thread: ThreadRecord, **_: Any) -> None:
    has_probe = graph_with(thread.definition_id).nodes[event.data["node"]].limits.has_probe
    Doubt.objects.create(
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
    answered = Doubt.objects.filter(thread_id=event.chain, place=step.place, answer=event.data["after"])
    doubt = answered.filter(step__gte=step.number).earliest("seq")
    Alarm.objects.create(doubt=doubt, seq=event.seq, raised_at=event.at)


def _alarm_cleared(event: EventRecord, **_: Any) -> None:
    Alarm.objects.filter(doubt__thread_id=event.chain, seq=event.data["alarm"]).update(
        cleared_by_name=event.actor_name, reason_ref=event.data["reason_ref"], cleared_at=event.at
    )


def _doubt_of(event: EventRecord) -> QuerySet[Doubt]:
    return Doubt.objects.filter(thread_id=event.chain, seq=event.data["held"])
