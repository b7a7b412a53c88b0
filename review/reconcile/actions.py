"""What an admin does about a doubt. Each action raises `Refused` and changes nothing, or goes on record."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import transaction

from review.decisions import NotAllowed
from review.locking import lock_thread
from review.reconcile.models import Alarm, Doubt, LateResult
from workflow.engine import reconciling
from workflow.engine.changing import change
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.rules.remarks import checked_remark
from workflow.rules.run import Run
from workflow.rules.words import Answer, Kind
from workflow.web.roles import ADMIN, roles_of

ANSWERS = (Answer.HAPPENED, Answer.RUN_AGAIN, Answer.GIVE_UP)
DID = {
    Answer.HAPPENED: "found that it happened",
    Answer.RUN_AGAIN: "let it run again",
    Answer.GIVE_UP: "gave it up",
    Answer.PROBE: "found the effect",
}


class Overtaken(Refused):
    """Something happened after the admin last looked."""


def settle(
    doubt: Doubt,
    *,
    by: AbstractBaseUser,
    authenticated: str,
    answer: str,
    reason: str,
    output: Mapping[str, Any] | None = None,
    acknowledged: bool = False,
    differs: bool | str = False,
    late_results_seen: int = 0,
) -> None:
    """Sign `by`'s answer, and move the thread."""
    with _as_admin(doubt, by) as actor:
        refuse_if_settled(doubt)
        if answer not in ANSWERS:
            raise Refused("Say whether it happened, may run again, or is given up.")
        # A success that comes just before the answer raises no alarm, so it must not go unseen.
        if LateResult.objects.filter(thread_id=doubt.thread_id, place=doubt.place).count() > late_results_seen:
            raise Overtaken("Its worker has reported since you looked. Read the late result, then answer again.")
        reconciling.settle_effect(
            doubt.thread_id,
            doubt.seq,
            by=actor,
            authenticated=authenticated,
            answer=Answer(answer),
            reason=reason,
            output=output,
            acknowledged=acknowledged,
            differs=differs,
        )
    doubt.refresh_from_db()


def ask_probe(doubt: Doubt, *, by: AbstractBaseUser) -> None:
    with _as_admin(doubt, by) as actor:
        refuse_if_settled(doubt)
        reconciling.ask_probe(doubt.thread_id, doubt.seq, by=actor)


def clear_alarms(doubt: Doubt, *, by: AbstractBaseUser, reason: str) -> None:
    reason = checked_remark(reason, needed_for="Clearing an alarm")
    with _as_admin(doubt, by) as actor:
        alarms = list(Alarm.objects.sounding().filter(doubt=doubt))
        if not alarms:
            raise Overtaken("No alarm is sounding here, so your note was not recorded.")

        def clear(run: Run) -> None:
            reason_ref = None if run.thread.erased_at else run.journal.keep(reason)
            for alarm in alarms:
                run.journal.append(Kind.EFFECT_ALARM_CLEARED, actor, {"alarm": alarm.seq, "reason_ref": reason_ref})

        change(doubt.thread_id, clear)


def refuse_if_settled(doubt: Doubt) -> None:
    if not doubt.is_open:
        who = "The probe" if doubt.answer == Answer.PROBE else doubt.actor_name or doubt.actor
        raise Overtaken(f"{who} already {DID[Answer(doubt.answer)]}, and that stands.")


@contextmanager
def _as_admin(doubt: Doubt, user: AbstractBaseUser) -> Iterator[Actor]:
    """Under the thread's lock, where the role and the doubt are read afresh."""
    with transaction.atomic():
        lock_thread(doubt.thread_id)
        if ADMIN not in roles_of(user):
            raise NotAllowed(f"Reconciling takes an active account with the role {ADMIN}.")
        doubt.refresh_from_db()
        yield Actor.of(user)
