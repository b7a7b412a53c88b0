"""What became of each effect that an approval unlocked. It is read from the steps that cite the approval."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from review.models import ReviewRequest
from workflow.machine import patches
from workflow.machine.enums import Answer, Kind, Outcome, Phase, StepStatus
from workflow.machine.manifest import Unlock
from workflow.models import Branch, Event, Step
from workflow.signing.envelopes import unverified_statement
from workflow.store.queries import starts_with_approval
from workflow.web.formatting import Look


class Fate(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    HAPPENED = "happened"
    DIFFERED = "differed"
    UNDONE = "undone"
    UNKNOWN = "unknown"
    GIVEN_UP = "given_up"
    FAILED = "failed"
    NOT_RUN = "not_run"


_LOOKS = {
    Fate.PENDING: Look("Not yet", "clock", "plain"),
    Fate.RUNNING: Look("Running", "running", "info"),
    Fate.HAPPENED: Look("Happened", "done", "good"),
    Fate.DIFFERED: Look("Happened, but not as approved", "alert", "warn"),
    Fate.UNDONE: Look("Happened, and was undone", "again", "plain"),
    Fate.UNKNOWN: Look("Outcome unknown", "alert", "alarm"),
    Fate.GIVEN_UP: Look("May have happened", "alert", "alarm"),
    Fate.FAILED: Look("Failed", "failed", "bad"),
    Fate.NOT_RUN: Look("Did not run", "stopped", "plain"),
}


@dataclass(frozen=True)
class Effect:
    unlock: Unlock
    fate: Fate
    at: datetime | None = None  # when its last attempt ended

    @property
    def look(self) -> Look:
        return _LOOKS[self.fate]

    @property
    def is_under_way(self) -> bool:
        return self.fate in (Fate.PENDING, Fate.RUNNING, Fate.UNKNOWN)


def effects_of(request: ReviewRequest) -> list[Effect]:
    """Empty unless the request was approved."""
    if request.status != Outcome.APPROVED or not request.manifest.unlocks:
        return []
    # The thread is read before its steps, so an effect that ends meanwhile is not reported as never run.
    request.thread.refresh_from_db(fields=["ending"])
    may_start = not request.thread.ending and not _was_asked_again(request)
    starts = (event.data for event in starts_with_approval(request.thread_id, request.seq, after=request.seq))
    newest = {data["node"]: data["number"] for data in starts if request.seq in data["approvals"]}
    steps = {step.node: step for step in Step.objects.filter(thread_id=request.thread_id, number__in=newest.values())}
    return [
        Effect(unlock, _fate_of(step), step.finished_at)
        if (step := steps.get(unlock.node))
        else Effect(unlock, Fate.PENDING if may_start else Fate.NOT_RUN)
        for unlock in request.manifest.unlocks
    ]


def _was_asked_again(request: ReviewRequest) -> bool:
    later = ReviewRequest.objects.filter(thread_id=request.thread_id, gate=request.gate, seq__gt=request.seq)
    return any(patches.precedes(request.place, place) for place in later.values_list("place", flat=True))


def _fate_of(step: Step) -> Fate:
    if step.status == StepStatus.RUNNING:
        return Fate.RUNNING
    if step.status == StepStatus.COMPLETED:
        return Fate.UNDONE if _was_undone(step) else Fate.DIFFERED if _differed(step) else Fate.HAPPENED
    branches = Branch.objects.filter(thread_id=step.thread_id, place=step.place)
    phase = branches.values_list("phase", flat=True).first()
    if phase in (Phase.READY, Phase.QUEUED, Phase.RUNNING):
        return Fate.RUNNING
    if step.settled_as == Answer.GIVE_UP:
        return Fate.GIVEN_UP
    return Fate.UNKNOWN if phase == Phase.RECONCILE or step.status == StepStatus.UNKNOWN else Fate.FAILED


def _differed(step: Step) -> bool:
    if step.settled_as != Answer.HAPPENED:
        return False
    events = Event.objects.filter(chain=step.thread_id, kind=Kind.EFFECT_SETTLED).values_list("data", flat=True)
    return any(data.get("differs") and unverified_statement(data["envelope"])["step"] == step.number for data in events)


def _was_undone(step: Step) -> bool:
    if not (step.thread.ending and step.thread.graph_at(seq=None).undo_nodes):
        return False
    moves = Event.objects.filter(chain=step.thread_id, kind=Kind.MOVED).values_list("data", flat=True)
    places = [move["place"] for move in moves.iterator() if move.get("undoes") == step.place]
    return Step.objects.filter(thread_id=step.thread_id, place__in=places, status=StepStatus.COMPLETED).exists()
