"""What an admin does about an unknown outcome, and the findings that they are shown first.

Each action either records its event and rows, or raises `Refused` and changes nothing.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from django.contrib.auth.base_user import AbstractBaseUser
from django.core.paginator import Page, Paginator
from django.db import transaction
from pydantic_core import from_json

from review.actions import NotAllowed, lock_thread
from review.evidence import ReviewContent, content_of, with_comments
from review.models import Alarm, Decision, LateResult, ReviewRequest, UnknownOutcome
from workflow import actions
from workflow.caching import cached_property
from workflow.definition.graph import Change
from workflow.errors import Refused, Unverified
from workflow.machine import patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Actor, Answer, Kind, checked_comment
from workflow.machine.patches import unpack
from workflow.machine.reasons import Code, code_of, read
from workflow.machine.state import BranchState, ThreadState
from workflow.machine.wording import sentence
from workflow.models import Call, Event, LostEffect, Step, Thread
from workflow.runtime.discrepancies import Discrepancy, unpack_discrepancies
from workflow.serializers import error_message
from workflow.signing.envelopes import unverified_statement
from workflow.store import blobs, queries
from workflow.store.restores import lost_effects_of
from workflow.store.transaction import change
from workflow.text import label
from workflow.web.permissions import ADMIN, roles_of
from workflow.web.views.threads import explain, read_texts

LOST_EFFECTS_SHOWN = 20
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
    doubt: UnknownOutcome,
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
        # A success that comes just before the answer raises no alarm, so the admin must have seen it.
        if LateResult.objects.filter(thread_id=doubt.thread_id, place=doubt.place).count() > late_results_seen:
            raise Overtaken("Its worker has reported since you looked. Read the late result, then answer again.")
        event = actions.settle_effect(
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
        record_settlement(event)
    doubt.refresh_from_db()


def record_settlement(event: EventRecord) -> None:
    """Write the row for an admin's `effect.settled` event, in the transaction that wrote the event."""
    UnknownOutcome.objects.filter(thread_id=event.chain, seq=event.data["held"]).update(
        answer=event.data["answer"],
        actor=event.actor,
        actor_name=event.actor_name,
        authenticated=unverified_statement(event.data["envelope"])["authenticated"],
        reason_ref=event.data["reason_ref"],
        settled_at=event.at,
    )


def ask_probe(doubt: UnknownOutcome, *, by: AbstractBaseUser) -> None:
    with _as_admin(doubt, by) as actor:
        refuse_if_settled(doubt)
        if event := actions.ask_probe(doubt.thread_id, doubt.seq, by=actor):
            UnknownOutcome.objects.filter(pk=doubt.pk).update(probe="asked", probed_at=event.at, probe_error_ref=None)


def clear_alarms(doubt: UnknownOutcome, *, by: AbstractBaseUser, reason: str) -> None:
    reason = checked_comment(reason, needed_for="Clearing an alarm")
    with _as_admin(doubt, by) as actor:
        alarms = list(Alarm.objects.sounding().filter(doubt=doubt))
        if not alarms:
            raise Overtaken("No alarm is sounding here, so your note was not recorded.")

        def clear(state: ThreadState) -> None:
            reason_ref = None if state.thread.erased_at else state.changeset.put_blob(reason)
            for alarm in alarms:
                state.changeset.append(Kind.EFFECT_ALARM_CLEARED, actor, {"alarm": alarm.seq, "reason_ref": reason_ref})
                alarm.cleared_by_name, alarm.reason_ref, alarm.cleared_at = actor.name, reason_ref, state.now

        change(doubt.thread_id, clear)
        Alarm.objects.bulk_update(alarms, ["cleared_by_name", "reason_ref", "cleared_at"])


def refuse_if_settled(doubt: UnknownOutcome) -> None:
    if not doubt.is_open:
        who = "The probe" if doubt.answer == Answer.PROBE else doubt.actor_name or doubt.actor
        raise Overtaken(f"{who} already {DID[Answer(doubt.answer)]}, and that stands.")


@contextmanager
def _as_admin(doubt: UnknownOutcome, user: AbstractBaseUser) -> Iterator[Actor]:
    """Lock the thread, then read the user's roles and the unknown outcome again."""
    with transaction.atomic():
        lock_thread(doubt.thread_id)
        if ADMIN not in roles_of(user, doubt.thread.flow):
            raise NotAllowed(f"Reconciling takes an active account with the role {ADMIN}.")
        doubt.refresh_from_db()
        yield Actor.of(user)


Sides = list[tuple[str, str, Any]]  # the approved value and the given one, each with its place in words and its name


def side_by_side(discrepancies: Iterable[Discrepancy]) -> list[Sides]:
    def side(path: str, value: Any) -> tuple[str, str, Any]:
        names = path.split(".")
        return ", ".join(map(label, names)), names[-1], value

    return [[side(each.approved_as, each.approved), side(each.given_as, each.given)] for each in discrepancies]


def discrepancies_in(event: Event) -> list[Sides]:
    """Those that a settlement records. Empty once they are erased or damaged; the event still says that it differs."""
    ref = event.data.get("discrepancies_ref")
    try:
        return side_by_side(unpack_discrepancies(blobs.read(event.chain, ref))) if ref else []
    except Unverified:
        return []


def differing_settlements(thread: Thread) -> dict[int, list[Sides]]:
    """By the seq of the `effect.unknown` event."""
    settlements = Event.objects.filter(chain=thread.id, kind=Kind.EFFECT_SETTLED)
    return {event.data["held"]: discrepancies_in(event) for event in settlements if event.data.get("differs")}


class Repeated(NamedTuple):
    node: str
    thread_id: str
    key: str
    step: Step | None  # None if the reader cannot see it


class Findings:
    def __init__(self, doubt: UnknownOutcome) -> None:
        self.doubt, self.thread = doubt, doubt.thread
        self.definition = self.thread.definition_at(step=doubt.step)
        self.node = self.definition.graph.nodes[doubt.node]
        self.flow = queries.code_for(self.definition.pk)
        self.steps = list(self.thread.steps.filter(place=doubt.place, number__lte=doubt.step).order_by("number"))
        self.late = list(LateResult.objects.filter(thread=self.thread, place=doubt.place))

    @property
    def is_undo(self) -> bool:
        return self.doubt.node in self.definition.graph.undo_nodes.values()

    @property
    def purpose(self) -> str:
        """The first paragraph of the node's docstring."""
        return self.flow.nodes[self.doubt.node].description if self.flow else ""

    @cached_property
    def attempts(self) -> list[tuple[Step, str]]:
        errors = read_texts(self.thread, [step.error_ref for step in self.steps])
        return [(step, error_message(errors.get(step.error_ref, ""))) for step in self.steps]

    @cached_property
    def calls(self) -> list[tuple[Call, Any]]:
        """Those of the last attempt, each with a tool's arguments."""
        calls = self.thread.calls.filter(step=self.doubt.step).order_by("number")
        return [(call, from_json(self._read(call.request_ref) or b"{}").get("arguments")) for call in calls]

    @cached_property
    def approvals(self) -> list[tuple[ReviewRequest, ReviewContent, list[tuple[Decision, str]]]]:
        requests = ReviewRequest.objects.filter(thread=self.thread, seq__in=self.doubt.approvals).order_by("seq")
        return [(each, content_of(each), with_comments(self.thread, each.decisions.all())) for each in requests]

    @cached_property
    def given(self) -> list[tuple[str, Any]]:
        """What the node could read, apart from what its approvals show."""
        try:
            if self.is_undo:
                state = queries.state_to_undo(self.thread, self.doubt.place)
            else:
                state = queries.state_before(self.thread, self.doubt.place, step=self.doubt.step)
        except Unverified:
            return []
        if self.node.approval:
            names = [*self.definition.graph.inputs, *(self.node.reads or ())]
        else:
            names = list(state if self.node.reads is None else self.node.reads)
        return [(name, state[name]) for name in dict.fromkeys(names) if name in state and state[name] != []]

    @property
    def item(self) -> int | None:
        return None if self.steps[-1].item is None else self.steps[-1].item + 1

    @cached_property
    def late_results(self) -> list[tuple[LateResult, list[Change], str]]:
        events = Event.objects.filter(chain=self.thread.id, seq__in=[late.seq for late in self.late])
        errors = explain(self.thread, events, "error_ref")
        return [(late, self._changes(late.output_ref), errors.get(late.seq, "")) for late in self.late]

    @property
    def reported(self) -> list[Change] | None:
        """The patch of the newest late success, if there is one."""
        return next((changes for late, changes, _ in reversed(self.late_results) if late.succeeded), None)

    @cached_property
    def lost_effects(self) -> Page[LostEffect]:
        return Paginator(lost_effects_of(self.thread), LOST_EFFECTS_SHOWN).page(1)

    @cached_property
    def repeated(self) -> Repeated | None:
        """The step of a source or a fork that this effect waits because of."""
        if code_of(held_for := self.steps[-1].reason) != Code.HELD_FORK:
            return None
        _, node, number, thread_id, key, *_ = read(held_for)
        return Repeated(node, thread_id, key, Step.objects.filter(thread_id=thread_id, number=number).first())

    @cached_property
    def hazard(self) -> str:
        """Why running it again takes an acknowledgement: "succeeded", "silent", "repeated", or "" if it takes none."""
        branch = self.thread.branches.filter(path=patches.path_of(self.doubt.place)).first()
        if branch is None or not self.doubt.is_open:
            return ""
        visit = BranchState.read(branch.state).visit
        hazards = {"succeeded": visit.succeeded_late, "silent": visit.orphaned_steps, "repeated": self.repeated}
        return next((name for name, is_there in hazards.items() if is_there), "")

    @property
    def probe_error(self) -> str:
        probes = Event.objects.filter(chain=self.thread.id, kind=Kind.EFFECT_PROBED, seq__gt=self.doubt.seq)
        newest = next((each for each in probes.order_by("-seq") if each.data["held"] == self.doubt.seq), None)
        return sentence(newest.data.get("because", "") if newest else "", self._remark(self.doubt.probe_error_ref))

    @property
    def reason(self) -> str:
        return self._remark(self.doubt.reason_ref)

    @cached_property
    def output(self) -> list[Change]:
        found = self.doubt.answer in (Answer.HAPPENED, Answer.PROBE)
        return self._changes(self.steps[-1].output_ref) if found else []

    @cached_property
    def discrepancies(self) -> list[Sides] | None:
        """None unless it was settled as differing from what was approved."""
        return differing_settlements(self.thread).get(self.doubt.seq)

    @cached_property
    def alarms(self) -> list[tuple[Alarm, str]]:
        return [(alarm, self._remark(alarm.reason_ref)) for alarm in self.doubt.alarms.all()]

    @property
    def is_alarmed(self) -> bool:
        return any(alarm.cleared_at is None for alarm, _ in self.alarms)

    def _remark(self, ref: str | None) -> str:
        return read_texts(self.thread, [ref]).get(ref, "")

    def _changes(self, ref: str | None) -> list[Change]:
        return unpack(body) if (body := self._read(ref)) else []

    def _read(self, ref: str | None) -> bytes | None:
        """None where it is erased or damaged. The thread's page says which."""
        try:
            return blobs.read(self.thread.id, ref) if ref else None
        except Unverified:
            return None
