"""A claim tells colleagues that someone is on a request. It lapses by itself, and it stops nobody from deciding."""

from datetime import timedelta
from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction
from django.db.models import Q

from review.locking import lock_thread
from review.models import Notice, Request, RequestQuerySet
from review.notices.posting import post
from workflow.engine import clock
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.roles import roles_of

CLAIM = timedelta(hours=8)
TURN = timedelta(minutes=15)  # the claim that comes with taking the next request
UNCLAIMED: dict[str, Any] = {"claimant": None, "claimed_until": None}


def claim(request: Request, *, by: AbstractBaseUser, taking_from: AbstractBaseUser | None = None) -> None:
    """`taking_from` is the holder whom `by` saw and means to relieve."""
    if not _set_holder(request, by, CLAIM, relieving=[by.pk, (taking_from or by).pk]):
        raise _too_late(request)


def release(request: Request, *, by: AbstractBaseUser) -> None:
    Request.objects.filter(id=request.id, claimant=by.pk).update(**UNCLAIMED)


def hand_over(request: Request, *, by: AbstractBaseUser, to: AbstractBaseUser) -> None:
    if request.role not in roles_of(to):
        raise Refused(f"{to.get_username()} does not have the role {request.role}.")
    with transaction.atomic():
        lock_thread(request.thread_id)
        if not _set_holder(request, to, CLAIM, relieving=[by.pk]):
            raise _too_late(request)
        post(Notice.Kind.HANDED_OVER, request, only_for=to)


def take_next(among: RequestQuerySet, *, by: AbstractBaseUser, past: Request | None = None) -> Request | None:
    """The first request that `by` could approve and that nobody else is on, held for a turn.

    `past` is one that they are skipping: the search starts behind it, and then from the top.
    """
    now = clock.now()
    free = among.waiting().filter(_free_for([by.pk])).approvable_by(Actor.of(by))
    searches = [free]
    if past:
        Request.objects.filter(id=past.id, claimant=by.pk, claimed_until__lte=now + TURN).update(**UNCLAIMED)
        behind = Q(rank__gt=past.rank) | Q(rank=past.rank, id__gt=past.id)
        searches = [free.filter(behind), free.exclude(id=past.id)]
    for search in searches:
        while found := search.order_by("rank", "id").first():
            # A colleague may take it between the reading and the update, and then it is no longer free.
            if found.holder == by or _set_holder(found, by, TURN, relieving=[by.pk]):
                return found
    return None


def _free_for(keys: list[Any]) -> Q:
    return Q(claimant=None) | Q(claimed_until__lte=clock.now()) | Q(claimant__in=keys)


def _set_holder(request: Request, holder: AbstractBaseUser, span: timedelta, *, relieving: list[Any]) -> bool:
    free = Request.objects.waiting().filter(_free_for(relieving), id=request.id)
    return bool(free.update(claimant=holder.pk, claimed_until=clock.now() + span))


def _too_late(request: Request) -> Refused:
    holder = Request.objects.get(id=request.id).holder
    return Refused(f"{holder.get_username()} has claimed this request." if holder else "This request is closed.")
