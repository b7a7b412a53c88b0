"""Who has a request: claims, hand-overs, absences with their cover, and finding requests that nobody can approve.

A claim tells colleagues that someone is working on a request. It expires, and it does not stop others from deciding.
It is given only to someone who can approve the request, and it ends when they no longer can.
"""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction
from django.db.models import Q

from review.accounts.actions import colleagues_of
from review.actions import UNCLAIMED, lock_thread
from review.approvers import AWAY, NO_PASSKEY, Roster
from review.models import Absence, Notice, ReviewRequest, ReviewRequestQuerySet
from review.notifications import notice_of, post
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.models import Thread
from workflow.signing.canonical import timestamp
from workflow.store import clock
from workflow.store.transaction import installation_chain, lock_free_threads
from workflow.web.permissions import ADMIN

CLAIM = timedelta(hours=8)
TURN = timedelta(minutes=15)  # the claim that comes with taking the next request
LONGEST_ABSENCE = timedelta(days=366)

WENT_AWAY, CAME_BACK = "account.away", "account.back"

_CHECKED_PER_RUN = 500  # for each role of each flow


def claim(request: ReviewRequest, *, by: AbstractBaseUser, taking_from: AbstractBaseUser | None = None) -> None:
    """`taking_from` is the claimant whom `by` saw on the page and wants to replace."""
    if why := Roster().obstacles(request)(by):
        raise Refused(f"You {why}, so you cannot claim this request.")
    if not _set_holder(request, by, CLAIM, replacing=[by.pk, (taking_from or by).pk]):
        raise _claim_refusal(request)


def release(request: ReviewRequest, *, by: AbstractBaseUser) -> None:
    ReviewRequest.objects.filter(id=request.id, claimant=by.pk).update(**UNCLAIMED)


def hand_over(request: ReviewRequest, *, by: AbstractBaseUser, to: AbstractBaseUser) -> AbstractBaseUser:
    """Returns who has it now, which is the cover of someone who is away."""
    with transaction.atomic():
        lock_thread(request.thread_id)
        roster = Roster()
        holder: AbstractBaseUser | None = roster.stand_in(request, to)
        if holder is None:
            raise Refused(f"{to.get_username()} {roster.obstacles(request)(to)}. Choose someone else.")
        if not _set_holder(request, holder, CLAIM, replacing=[by.pk]):
            raise _claim_refusal(request)
        post(Notice.Kind.HANDED_OVER, request, only_for=holder)
    return holder


def end_turn(request: ReviewRequest, *, by: AbstractBaseUser) -> None:
    """Release the claim that came with taking the request, but not a longer one."""
    turn = ReviewRequest.objects.filter(id=request.id, claimant=by.pk, claimed_until__lte=clock.now() + TURN)
    turn.update(**UNCLAIMED)


def take_next(
    among: ReviewRequestQuerySet, *, by: AbstractBaseUser, skipped: Collection[UUID | str] = ()
) -> ReviewRequest | None:
    """The first request that `by` can approve and that nobody else has claimed. It is claimed for `TURN`."""
    roster = Roster()
    free = among.waiting().filter(_free_for([by.pk])).approvable_by(Actor.of(by)).order_by("rank", "id")
    passed = list(skipped)
    while found := free.exclude(id__in=passed).select_related("thread").first():
        why = roster.obstacles(found)(by)
        # A colleague may take it between the reading and the update, and then it is no longer free.
        if not why and (found.holder == by or _set_holder(found, by, TURN, replacing=[by.pk])):
            return found
        if why == AWAY:
            break
        if why == NO_PASSKEY and found.thread.definition.graph.gate(found.gate).passkey:
            free = free.exclude(thread__definition=found.thread.definition_id, gate=found.gate)
        passed.append(found.id)
    return None


def _free_for(keys: list[Any]) -> Q:
    return Q(claimant=None) | Q(claimed_until__lte=clock.now()) | Q(claimant__in=keys)


def _set_holder(request: ReviewRequest, holder: AbstractBaseUser, span: timedelta, *, replacing: list[Any]) -> bool:
    free = ReviewRequest.objects.waiting().filter(_free_for(replacing), id=request.id)
    return bool(free.update(claimant=holder.pk, claimed_until=clock.now() + span))


def _claim_refusal(request: ReviewRequest) -> Refused:
    holder = ReviewRequest.objects.get(id=request.id).holder
    return Refused(f"{holder.get_username()} has claimed this request." if holder else "This request is closed.")


def go_away(person: AbstractBaseUser, *, until: datetime, cover: AbstractBaseUser | None, by: Actor) -> None:
    """A cover gains no role. They get those of the person's claims that they can approve in their own name."""
    if not timedelta(0) < until - clock.now() <= LONGEST_ABSENCE:
        raise Refused("Choose a day of return after today, and within a year.")
    with installation_chain() as chain:
        if cover and not colleagues_of(person).filter(pk=cover.pk).exists():
            raise Refused(f"{cover.get_username()} shares no role with {person.get_username()}, so cannot cover.")
        if cover and Absence.objects.current().filter(user=cover.pk).exists():
            raise Refused(f"{cover.get_username()} is away too. Choose someone else.")
        absence = {"until": until, "cover_id": cover.pk if cover else None}
        Absence.objects.update_or_create(user_id=person.pk, defaults=absence)
        named = Actor.of(cover).id if cover else None
        chain.append(WENT_AWAY, by, {"account": Actor.of(person).id, "until": timestamp(until), "cover": named})
    _reassign(ReviewRequest.objects.claimed_by(person), Roster())


def come_back(person: AbstractBaseUser, *, by: Actor) -> None:
    with installation_chain() as chain:
        if Absence.objects.current().filter(user=person.pk).delete()[0]:
            chain.append(CAME_BACK, by, {"account": Actor.of(person).id})


def check_approvers() -> None:
    """End the claims of people who can no longer approve, and mark the requests that too few people can."""
    roster, waiting = Roster(), ReviewRequest.objects.waiting()
    _reassign(waiting.filter(claimant__isnull=False, claimed_until__gt=clock.now()), roster)
    for role, flow in waiting.order_by().values_list("role", "flow").distinct():
        digest = roster.digest(role, flow)
        stale = waiting.filter(role=role, flow=flow).exclude(roster_digest=digest).order_by("rank")
        requests = list(stale.select_related("thread").defer("search_text")[:_CHECKED_PER_RUN])
        _mark({request: roster.has_enough_approvers(request) for request in requests}, digest)


def _reassign(claimed: ReviewRequestQuerySet, roster: Roster) -> None:
    for request in claimed.select_related("thread", "claimant").defer("search_text"):
        holder = request.holder
        if holder is None or (stand_in := roster.stand_in(request, holder)) == holder:
            continue
        with transaction.atomic():
            if not lock_free_threads([request.thread_id]):
                continue  # until the next run
            if stand_in is None:
                release(request, by=holder)
            elif _set_holder(request, stand_in, CLAIM, replacing=[holder.pk]):
                post(Notice.Kind.HANDED_OVER, request, only_for=stand_in)


def _mark(is_approvable: dict[ReviewRequest, bool], digest: str) -> None:
    if not is_approvable:
        return
    with transaction.atomic():
        free = lock_free_threads({request.thread_id for request in is_approvable})
        # A thread that has changed since it was read may have a new vote. Its requests wait for the next run.
        changed_at = dict(Thread.objects.filter(id__in=free).values_list("id", "updated_at"))
        current = [each for each in is_approvable if changed_at.get(each.thread_id) == each.thread.updated_at]
        rows = ReviewRequest.objects.filter(id__in=[each.id for each in current])
        short = rows.filter(id__in=[each.id for each in current if not is_approvable[each]])
        new = short.filter(unapprovable_since=None).only("id", "thread_id")
        Notice.objects.bulk_create(notice_of(Notice.Kind.UNAPPROVABLE, each, role=ADMIN) for each in new)
        new.update(unapprovable_since=clock.now())
        rows.filter(id__in=[each.id for each in current if is_approvable[each]]).update(unapprovable_since=None)
        rows.update(roster_digest=digest)
