"""What a request shows: the blobs that its manifest froze, each checked against its digest. Never the live state."""

from dataclasses import dataclass, field
from typing import Any

from review.models import Doubt, Request
from workflow.definition.stored_json import plain
from workflow.engine import content, history
from workflow.errors import Unverified
from workflow.models import Call
from workflow.rules.manifest import Exhibit
from workflow.rules.patches import unpack
from workflow.rules.words import Answer
from workflow.web.text import count_hidden
from workflow.web.values import is_policy


@dataclass(frozen=True)
class Shown:
    field: str
    value: Any
    calls: list[Call]

    @property
    def stand_in(self) -> bool:
        return any(call.stand_in for call in self.calls)


@dataclass(frozen=True)
class GivenUp:
    """An earlier call of the same tool, whose outcome is unknown."""

    step: int
    call: Any
    by: str
    reason: str


@dataclass(frozen=True)
class Dossier:
    subject: Shown | None = None
    evidence: list[Shown] = field(default_factory=list)
    inputs: list[tuple[str, Any]] = field(default_factory=list)  # an approval covers these too
    given_up: list[GivenUp] = field(default_factory=list)
    fault: str = ""
    erased: bool = False

    @property
    def warning(self) -> str | None:
        if not self.given_up:
            return None
        return (
            "An earlier call of this tool may have happened: its outcome is unknown, and an admin gave up on it. "
            "Approving this call could repeat its effect."
        )

    @property
    def policies(self) -> list[Shown]:
        return [shown for shown in self.evidence if is_policy(plain(shown.value)) and not shown.calls]

    @property
    def background(self) -> list[Shown]:
        return [shown for shown in self.evidence if shown not in self.policies]

    @property
    def hidden(self) -> int:
        """How many invisible or direction-changing characters there are in all of it."""
        return count_hidden([self.subject and self.subject.value, [each.value for each in self.evidence], self.inputs])


def dossier_of(request: Request) -> Dossier:
    if request.thread.erased_at:
        return Dossier(fault="its content was erased", erased=True)
    try:
        return _read(request)
    except Unverified as fault:
        return Dossier(fault=str(fault))


def _read(request: Request) -> Dossier:
    manifest, thread = request.manifest, request.thread
    if manifest.digest != request.manifest_digest:
        raise Unverified("its manifest has been altered")
    exhibits = (manifest.subject, *manifest.evidence)
    calls = list(thread.calls.filter(number__in=[origin.call for origin in request.origins]))

    def show(exhibit: Exhibit) -> Shown:
        numbers = {origin.call for origin in exhibit.origins}
        value = content.read_json(thread.id, exhibit.ref) if exhibit.ref else None
        return Shown(exhibit.field, value, [call for call in calls if call.number in numbers])

    unshown = set(thread.definition.graph.inputs) - {exhibit.field for exhibit in exhibits}
    given = unpack(content.read(thread.id, manifest.inputs_ref))
    return Dossier(
        subject=show(manifest.subject),
        evidence=[show(exhibit) for exhibit in manifest.evidence],
        inputs=[(change.field, change.value) for change in given if change.field in unshown],
        given_up=_given_up(request),
    )


def _given_up(request: Request) -> list[GivenUp]:
    thread = request.thread
    doubts = Doubt.objects.filter(thread=thread, step__in=request.manifest.given_up, answer=Answer.GIVE_UP)
    found = [
        GivenUp(
            step=doubt.step,
            call=history.state_before(thread, doubt.place).get(request.manifest.subject.field),
            by=doubt.actor_name or doubt.actor,
            reason=content.read(thread.id, doubt.reason_ref or "").decode(),
        )
        for doubt in doubts.order_by("step")
    ]
    if {each.step for each in found} != set(request.manifest.given_up):
        raise Unverified("the record of an earlier call that was given up on is missing")
    return found
