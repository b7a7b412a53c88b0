"""What a review request shows: its subject and evidence, changes since the last round, and its summary in the queue.

Values come from the blobs that the manifest names, each checked against its digest, and never from the live state.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import partial
from itertools import islice
from typing import Any
from uuid import UUID

from cachetools.func import ttl_cache
from django.db.models import Q
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from pydantic_core import from_json

from review.models import WITHDRAWN, Decision, ReviewRequest, UnknownOutcome
from review.titles import default_title
from workflow.definition.stored_json import drawable, file_in, labelled, plain
from workflow.errors import Unverified
from workflow.machine import patches
from workflow.machine.enums import Answer, Outcome, one_line
from workflow.machine.items import ItemChanges, items_in
from workflow.machine.manifest import EvidenceItem, Manifest
from workflow.machine.patches import unpack
from workflow.models import Call, Thread
from workflow.store import blobs, queries
from workflow.text import as_words, dollars, label
from workflow.web.attachments import ShownFile, shown_files
from workflow.web.formatting import amount_in, count_hidden, draw, is_diff, is_policy, marked
from workflow.web.views.threads import read_texts

# Matching is quadratic in the number of pieces, so a longer text is compared by lines, or not at all.
_MAX_PIECES = 600
_WORDS, _LINES = re.compile(r"\S+ *|\s+"), re.compile(r"[^\n]+\n?|\n")
_ABSENT: Any = object()

_EARLIER_SHOWN = 5

SUMMARY_LENGTH = 200
SEARCHED_LENGTH = 2_000  # of the subject, and again of the inputs
_VALUES_READ, _LENGTH_READ = 200, 100_000
_DIGEST = re.compile(r"[0-9a-f]{32,}")
_CHANGED_FILE = re.compile(r"^\+\+\+ (?:b/)?(\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Shown:
    field: str
    value: Any
    calls: list[Call]
    shares_calls: bool = False  # with the subject, whose card shows them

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
class ReviewContent:
    subject: Shown | None = None
    evidence: list[Shown] = field(default_factory=list)
    inputs: list[tuple[str, Any]] = field(default_factory=list)  # an approval covers these too
    given_up: list[GivenUp] = field(default_factory=list)
    title: str = ""
    item_changes: ItemChanges = field(default_factory=ItemChanges)  # that closed the request
    fault: str = ""
    erased: bool = False

    @property
    def approved(self) -> Any:
        """The subject, without the items that were rejected and with those that were edited."""
        value = self.subject and self.subject.value
        return self.item_changes.apply(value) if self.item_changes else value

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
        return [shown for shown in self.evidence if is_policy(plain(shown.value))]

    @property
    def background(self) -> list[Shown]:
        """The evidence that gets a card. A policy's result gets one too, if there are calls behind it to show."""
        policies, calls = self.policies, self.subject.calls if self.subject else []
        cards = [shown for shown in self.evidence if shown.calls or shown not in policies]
        return [
            replace(shown, calls=[], shares_calls=True) if calls and shown.calls == calls else shown for shown in cards
        ]

    @property
    def files(self) -> list[tuple[str, ShownFile]]:
        """The images and PDFs to draw, each once, with the name of the field that has it."""
        first: dict[ShownFile, str] = {}
        for name, file in self._files():
            first.setdefault(file, name)
        return [(name, file) for file, name in first.items() if file.can_be_drawn]

    @property
    def undrawn_inputs(self) -> list[tuple[str, Any]]:
        drawn = {name for name, _ in self.files}
        return [(name, value) for name, value in self.inputs if name not in drawn or file_in(value) is None]

    def has_file(self, sha256: str) -> bool:
        return any(file.sha256 == sha256 for _, file in self._files())

    def _files(self) -> Iterator[tuple[str, ShownFile]]:
        shown = [(each.field, each.value) for each in (self.subject, *self.evidence) if each]
        for name, value in (*shown, *self.inputs):
            yield from shown_files(name, labelled(value))

    @property
    def hidden(self) -> int:
        """How many invisible or direction-changing characters there are in all of it."""
        return count_hidden([self.subject and self.subject.value, [each.value for each in self.evidence], self.inputs])


def content_of(request: ReviewRequest) -> ReviewContent:
    if request.thread.erased_at:
        return ReviewContent(title=label(request.gate), fault="its content was erased", erased=True)
    try:
        return _read(request)
    except Unverified as fault:
        return ReviewContent(title=label(request.gate), fault=str(fault))


def _read(request: ReviewRequest) -> ReviewContent:
    manifest, thread = request.manifest, request.thread
    if manifest.digest != request.manifest_digest:
        raise Unverified("its manifest has been altered")
    items = (manifest.subject, *manifest.evidence)
    calls = list(thread.calls.filter(number__in=[call for origin in request.origins for call in origin.calls]))

    def show(item: EvidenceItem) -> Shown:
        numbers = {call for origin in item.origins for call in origin.calls}
        value = blobs.read_json(thread.id, item.ref) if item.ref else None
        return Shown(item.field, value, [call for call in calls if call.number in numbers])

    graph, subject, read = thread.graph_at(seq=request.seq), show(manifest.subject), partial(blobs.read, thread.id)
    title = (
        read(manifest.title_ref).decode() if manifest.title_ref else default_title(manifest, drawable(subject.value))
    )
    unshown = set(graph.inputs) - {item.field for item in items}
    given = unpack(blobs.read(thread.id, manifest.inputs_ref))
    return ReviewContent(
        subject=subject,
        title=title,
        item_changes=ItemChanges.of(request.changed_items, read) if request.changed_items else ItemChanges(),
        evidence=[show(item) for item in manifest.evidence],
        inputs=[(change.field, change.value) for change in given if change.field in unshown],
        given_up=_given_up(request),
    )


def _given_up(request: ReviewRequest) -> list[GivenUp]:
    thread = request.thread
    effects = UnknownOutcome.objects.filter(thread=thread, step__in=request.manifest.given_up, answer=Answer.GIVE_UP)
    found = [
        GivenUp(
            step=effect.step,
            call=queries.state_before(thread, effect.place, step=effect.step).get(request.manifest.subject.field),
            by=effect.actor_name or effect.actor,
            reason=blobs.read(thread.id, effect.reason_ref or "").decode(),
        )
        for effect in effects.order_by("step")
    ]
    if {each.step for each in found} != set(request.manifest.given_up):
        raise Unverified("the record of an earlier call that was given up on is missing")
    return found


def with_comments(thread: Thread, decisions: Iterable[Decision]) -> list[tuple[Decision, str]]:
    decisions = list(decisions)
    comments = read_texts(thread, [decision.comment_ref for decision in decisions])
    return [(decision, comments.get(decision.comment_ref, "")) for decision in decisions]


@dataclass(frozen=True)
class Rounds:
    answers: list[tuple[Decision, str]]  # newest first, so the first is what caused this round
    changes: list[tuple[str, SafeString]] | None  # None where the last draft can no longer be read


def rounds_before(request: ReviewRequest, content: ReviewContent) -> Rounds | None:
    earlier: list[ReviewRequest] = []
    seq = request.follows
    while seq and len(earlier) < _EARLIER_SHOWN:
        earlier.append(ReviewRequest.objects.get(thread_id=request.thread_id, seq=seq))
        seq = earlier[-1].follows
    if not earlier:
        return None
    answers = with_comments(request.thread, Decision.objects.filter(request__in=earlier, final=True).order_by("-seq"))
    ref = earlier[0].manifest.subject.ref
    if content.subject is None or ref is None:
        return Rounds(answers, None)
    try:
        before = blobs.read_json(request.thread_id, ref)
    except Unverified:
        return Rounds(answers, None)
    name, rejected = content.subject.field, (earlier[0].changed_items or {}).get("rejected", [])
    changes = [(f"Rejected: item {at + 1}", _replaced(items_in(before)[at], _ABSENT, name)) for at in rejected]
    kept = ItemChanges(rejected).apply(before) if rejected else before
    return Rounds(answers, [*changes, *differences(labelled(kept), labelled(content.subject.value), name)])


def follows(manifest: Manifest) -> int | None:
    """The seq of the request that a new one follows. One in a sibling branch is about another value."""
    closed = ReviewRequest.objects.filter(thread_id=manifest.thread, status__in=list(Outcome)).order_by("-seq")
    if len(slots := manifest.place.split(".")) > 1:
        closed = closed.filter(~Q(place__startswith=f"{slots[0]}.") | Q(place__startswith=f"{slots[0]}.{slots[1]}."))
    for seq, place, gate, status in closed.values_list("seq", "place", "gate", "status"):
        if not patches.precedes(place, manifest.place):
            continue
        if status == Outcome.APPROVED:
            if gate == manifest.gate:
                return None
        elif closed.get(seq=seq).manifest.subject.field == manifest.subject.field:
            return seq
    return None


def next_round(request: ReviewRequest) -> ReviewRequest | None:
    later = ReviewRequest.objects.filter(thread_id=request.thread_id, seq__gt=request.seq).order_by("seq")
    if request.status == WITHDRAWN:
        branch = patches.path_of(request.place)
        return next((each for each in later.filter(gate=request.gate) if patches.path_of(each.place) == branch), None)
    return later.filter(follows=request.seq).first()


def differences(old: Any, new: Any, name: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, SafeString]]:
    """The location and the HTML of each change: field by field, and word by word within a text."""
    if isinstance(old, dict) and isinstance(new, dict) and not (ShownFile.of(old) or ShownFile.of(new)):
        for key in new | old:
            yield from differences(old.get(key, _ABSENT), new.get(key, _ABSENT), key, (*path, as_words(key)))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True), 1):
            yield from differences(before, after, name, (*path, f"item {number}"))
    elif (type(old), old) != (type(new), new) and not _same_amount(old, new, name):
        yield ", ".join(path) or label(name), _text_diff(old, new, name) or _replaced(old, new, name)


def _same_amount(old: Any, new: Any, name: str) -> bool:
    return amount_in(name, old) is not None and amount_in(name, old) == amount_in(name, new)


def _text_diff(old: Any, new: Any, name: str) -> SafeString | None:
    if not (isinstance(old, str) and isinstance(new, str)) or amount_in(name, new) is not None:
        return None
    for splitter in (_WORDS, _LINES):
        before, after = splitter.findall(old), splitter.findall(new)
        if max(len(before), len(after)) <= _MAX_PIECES:
            runs = format_html_join("", "<{0}>{1}</{0}>", _diff_runs(before, after))
            return format_html('<span class="prose" dir="auto">{}</span>', runs)
    return None


def _diff_runs(before: list[str], after: list[str]) -> Iterator[tuple[str, SafeString]]:
    for change, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        if start < end:
            yield "span" if change == "equal" else "del", marked("".join(before[start:end]))
        if change in ("replace", "insert"):
            yield "ins", marked("".join(after[new_start:new_end]))


def _replaced(old: Any, new: Any, name: str) -> SafeString:
    sides = ((tag, draw(value, name)) for tag, value in (("del", old), ("ins", new)) if value is not _ABSENT)
    return format_html('<div class="row replaced">{}</div>', format_html_join("", "<{0}>{1}</{0}>", sides))


def folded(text: str) -> str:
    """Remove case and accents. This is done in Python, because the two databases fold text differently."""
    letters = unicodedata.normalize("NFKD", one_line(text, SEARCHED_LENGTH).casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def summary_and_search_text(manifest: Manifest, subject_json: bytes | None, title: str = "") -> tuple[str, str]:
    """The subject and title are passed in, because their blobs are written in the same commit as the request."""
    thread = UUID(manifest.thread)
    subject = list(islice(_leaves(manifest.subject.field, drawable(from_json(subject_json or b"null"))), _VALUES_READ))
    try:
        inputs = _searched_inputs(thread, manifest.inputs_ref)
    except Unverified:  # the request's page shows the fault
        inputs = ""

    amounts = [(name, amount_in(name, text)) for name, text in subject]
    money = [f"{label(name[:-4])} {dollars(amount)}".strip() for name, amount in amounts if amount]
    words = [text for name, text in subject if amount_in(name, text) is None and not _DIGEST.fullmatch(text)]
    rest = [_files_in(text) if is_diff(text) else text for text in words]
    searched = (f"{manifest.thread} {manifest.flow} {manifest.gate} {title}", " ".join(text for _, text in subject))
    return one_line(title or " · ".join(money + rest), SUMMARY_LENGTH), " ".join([*map(folded, searched), inputs])


@ttl_cache(maxsize=16, ttl=60)  # each item of a map opens a request on the same inputs, which hold all the items
def _searched_inputs(thread: UUID, ref: str) -> str:
    given = [change.value for change in unpack(blobs.read(thread, ref))]
    return folded(" ".join(text for _, text in islice(_leaves("", drawable(given)), _VALUES_READ)))


def _files_in(diff: str) -> str:
    return "Changes " + ", ".join(_CHANGED_FILE.findall(diff))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if file := ShownFile.of(value):
        yield name, file.name or file.media_type
    elif isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(key, part)
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(name, part)
    elif value not in (None, "") and not isinstance(value, bool):
        yield name, str(value)[:_LENGTH_READ]
