"""A request that was sent back, edited or left to expire is followed by another on the same subject."""

from dataclasses import dataclass

from django.utils.safestring import SafeString

from review.comments import with_comments
from review.differences import differences
from review.dossier import Dossier
from review.models import Decision, Request
from workflow.definition.stored_json import labelled
from workflow.engine import content
from workflow.errors import Unverified
from workflow.rules import places
from workflow.rules.manifest import Manifest
from workflow.rules.words import Outcome

_EARLIER_SHOWN = 5


@dataclass(frozen=True)
class Rounds:
    answers: list[tuple[Decision, str]]  # newest first, so the first is what caused this round
    changes: list[tuple[str, SafeString]] | None  # None where the last draft can no longer be read


def follows(manifest: Manifest) -> int | None:
    """The seq of the request that a new one follows. One in a sibling branch is about another value."""
    closed = Request.objects.filter(thread_id=manifest.thread, status__in=list(Outcome)).order_by("-seq")
    for seq, place, gate, status in closed.values_list("seq", "place", "gate", "status"):
        if not places.precedes(place, manifest.place):
            continue
        if status == Outcome.APPROVED:
            if gate == manifest.gate:
                return None
        elif closed.get(seq=seq).manifest.subject.field == manifest.subject.field:
            return seq
    return None


def next_round(request: Request) -> Request | None:
    return Request.objects.filter(thread_id=request.thread_id, follows=request.seq).order_by("seq").first()


def rounds_before(request: Request, dossier: Dossier) -> Rounds | None:
    earlier: list[Request] = []
    seq = request.follows
    while seq and len(earlier) < _EARLIER_SHOWN:
        earlier.append(Request.objects.get(thread_id=request.thread_id, seq=seq))
        seq = earlier[-1].follows
    if not earlier:
        return None
    answers = with_comments(request.thread, Decision.objects.filter(request__in=earlier, final=True).order_by("-seq"))
    ref = earlier[0].manifest.subject.ref
    if dossier.subject is None or ref is None:
        return Rounds(answers, None)
    try:
        before = content.read_json(request.thread_id, ref)
    except Unverified:
        return Rounds(answers, None)
    return Rounds(answers, list(differences(labelled(before), labelled(dossier.subject.value), dossier.subject.field)))
