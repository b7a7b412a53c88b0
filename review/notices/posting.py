"""Putting a notice in the outbox, in the transaction of what it is about."""

from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser

from review.models import Notice, Request
from workflow.engine import clock
from workflow.rules.records import EventRecord
from workflow.web.roles import ADMIN


def post(kind: str, request: Request, *, only_for: AbstractBaseUser | None = None, bulk: bool = False) -> None:
    Notice.objects.create(
        kind=kind,
        role=request.role,
        only_for_id=only_for.pk if only_for else None,
        thread_id=request.thread_id,
        request=request,
        bulk=bulk,
        created_at=clock.now(),
    )


def post_unknown_effect(event: EventRecord, **_: Any) -> None:
    Notice.objects.create(kind=Notice.Kind.UNKNOWN_EFFECT, role=ADMIN, thread_id=event.chain, created_at=event.at)
