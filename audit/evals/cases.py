"""Eval cases: their format, reading them from a file, building them from a thread, and storing them."""

import re
from collections.abc import Iterator, Sequence
from decimal import ROUND_UP, Decimal
from itertools import pairwise
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import Exists, OuterRef, Q, QuerySet
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from audit.models import EvalCase, Tombstone
from audit.replay import damaged, transcript_of
from review.models import ReviewRequest
from workflow.batches.readers.csv import COMMENTS, decode, without_fence
from workflow.calls.messages import ToolCall
from workflow.config import config
from workflow.definition.attachments import Attachment, as_given, plain_with, to_stored
from workflow.definition.codec import problems_in
from workflow.definition.graph import CANCEL, EFFECTS, Change, Graph, NodeKind, Verb
from workflow.definition.stored_json import plain, read_json
from workflow.definition.values import Budget
from workflow.errors import Refused, Unverified
from workflow.machine import patches
from workflow.machine.enums import Actor, CallStatus, Cause, Kind, Outcome, Status, StepStatus, one_line
from workflow.machine.items import ItemChanges
from workflow.machine.reasons import Code, code_of
from workflow.models import Thread
from workflow.money import MAX_DOLLARS, from_nanos
from workflow.simulation.recordings import Raised, RecordedCall, abridged, answered_calls, recorded
from workflow.simulation.store import Transcript, budget_of
from workflow.store import clock
from workflow.store.queries import code_for, graph_with
from workflow.store.transaction import installation_chain

MAX_NAME_LENGTH = 120
PROBLEMS_SHOWN = 20
CITATIONS = "citations"
SAVABLE_STATUSES = (Status.COMPLETED, Status.FAILED, Status.REVIEW, Status.EVENT)
CORRECTIONS = (Outcome.REJECTED, Outcome.EDITED)
HEADROOM = Decimal("1.5")  # a case's cost limit, as a multiple of what its thread spent
CASES_ADDED, CASE_REMOVED, CASES_EXPORTED = "eval.cases_added", "eval.case_removed", "eval.cases_exported"
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d{1,9})?")

Dollars = Annotated[Decimal, Field(ge=0, le=MAX_DOLLARS)]


def checked_name(name: str) -> str:
    if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME_LENGTH):
        raise ValueError(f"a name is one line of 1 to {MAX_NAME_LENGTH} printable characters")
    return name


Name = Annotated[str, AfterValidator(checked_name)]


class Part(BaseModel):
    # Reject unknown keys: a misspelt expectation would otherwise always pass.
    model_config = ConfigDict(frozen=True, extra="forbid")


class Decision(Part):
    gate: str
    outcome: Outcome
    by: list[str] = ["reviewer"]
    comment: str = ""
    subject: Any = None  # the draft that was decided on; if omitted, the decision matches any draft
    against_policy: bool = False
    edit: Any = None
    reject_items: list[int] = []  # at a `per_item` gate, by position
    edit_items: dict[int, Any] = {}
    essentials: Any = None  # the parts of an approved subject that a reworded draft must still have

    @property
    def items(self) -> ItemChanges:
        return ItemChanges(self.reject_items, self.edit_items)

    def essentials_are_in(self, subject: Any) -> bool:
        return self.essentials is None or not any(mismatches(self.essentials, subject, ""))

    def is_for(self, subject: Any, *, against_policy: bool) -> bool:
        if "subject" not in self.model_fields_set:
            return True
        return bool(without_call_id(self.subject) == without_call_id(subject) and self.against_policy == against_policy)


class Effect(Part):
    node: str
    changes: list[tuple[Verb, str, Any]] = []
    error: Raised | None = None


class Arrival(Part):
    wait: str
    value: Any = None
    timed_out: bool = False


class Ceilings(Part):
    usd: Dollars | None = None
    tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    tool_calls: Annotated[int, Field(ge=0, lt=2**31)] | None = None


class Expected(Part):
    status: Status | None = None
    state: dict[str, Any] = {}  # of an object, the keys that are given
    not_state: dict[str, Any] = {}
    path: list[str] | None = None
    cites: list[str] = []  # any one of these
    unreviewed: list[str] = []  # effects that need no person, in spite of the case's policy flags
    max_tool_calls: NonNegativeInt | None = None
    max_usd: Dollars | None = None
    max_tokens: NonNegativeInt | None = None


class Case(Part):
    format: Literal[1] = 1
    name: Name
    flow: str | None = None
    thread: UUID | None = None
    input: dict[str, Any]
    budget: Ceilings | None = None  # in place of the flow's
    calls: list[RecordedCall] = []
    decisions: list[Decision] = []
    effects: list[Effect] = []
    arrivals: list[Arrival] = []
    policy_flags: list[str] = []
    learned: dict[str, Annotated[float, Field(ge=0, le=1)]] = {}  # by gate, the chance of an error that it had learned
    expect: Expected = Expected()
    reference: Any = None  # for graders: what a reviewer wrote or said in place of the draft

    @property
    def gist(self) -> str:
        return one_line(" · ".join(value for value in self.input.values() if isinstance(value, str)), 160)

    def as_line(self) -> str:
        return self.model_copy(update={"format": self.format}).model_dump_json(exclude_unset=True)


def read_cases(file: BinaryIO, flow: str) -> list[Case]:
    """Read one case from each line, or raise `Refused` with the invalid lines."""
    limit = config().max_batch_bytes
    if len(content := file.read(limit + 1)) > limit:
        raise Refused(f"The file of cases is over the limit of {limit:,} bytes.")
    try:
        text = without_fence(decode(content))
    except UnicodeDecodeError:
        raise Refused("The file of cases is not UTF-8 text.") from None
    cases: dict[str, Case] = {}
    problems = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if line.strip() and not line.startswith(COMMENTS) and (problem := _add(line, flow, cases)):
            problems.append(f"line {number}: {problem}")
        if len(problems) == PROBLEMS_SHOWN:
            break
    if problems:
        raise Refused("\n  ".join(["No case was read. Each line must hold one case, as a JSON object.", *problems]))
    return list(cases.values())


def _add(line: str, flow: str, cases: dict[str, Case]) -> str | None:
    try:
        case = Case.model_validate(read_json(line))
    except ValidationError as error:
        return problems_in(error)
    except ValueError as error:
        return f"Invalid JSON: {error}"
    if case.flow not in (None, flow):
        return f"this is a case of {case.flow!r}, not of {flow}"
    if cases.setdefault(case.name, case) is not case:
        return f"an earlier case is also called {case.name!r}"
    return None


@transaction.atomic
def add_thread(thread_id: UUID | str, *, by: Actor, correction: bool = False, name: str | None = None) -> EvalCase:
    """Save a thread as a case. The thread stays locked until then, so that it cannot be erased meanwhile."""
    transcript = transcript_of(thread_id)
    thread = transcript.thread
    code = code_for(thread.definition_id)
    name = name if name is not None else f"{'correction' if correction else 'thread'}-{str(thread.id)[:8]}"
    graph = graph_with(thread.definition_id)
    budget = code.budget if code else None
    try:
        case = case_from(transcript, graph, name=name, usual_budget=budget, correction=correction)
    except Unverified as fault:
        raise damaged(thread.id, fault) from None
    except ValidationError as error:
        raise Refused(f"The case was refused: {problems_in(error)}.") from None
    return add_cases(thread.flow, [case], by=by)[0]


@transaction.atomic
def add_cases(flow: str, cases: Sequence[Case], *, by: Actor, replace: bool = False) -> list[EvalCase]:
    for thread_id in sorted({case.thread for case in cases if case.thread}):
        if is_erased(thread_id, lock=True):
            raise Refused(f"No case was added: one is from thread {thread_id}, whose content was erased.")
    rows = []
    for case in cases:
        if replace:
            EvalCase.objects.filter(flow=flow, name=case.name).delete()
        row = EvalCase(flow=flow, name=case.name, thread_id=case.thread, line=case.as_line(), by_name=str(by))
        row.is_correction = bool(case.expect.not_state)
        row.added_at = clock.now()
        try:
            row.save()
        except IntegrityError:
            raise Refused(f"{flow} already has a case called {case.name}.") from None
        rows.append(row)
    _record(CASES_ADDED, by, flow, rows)
    return rows


@transaction.atomic
def remove_case(row: EvalCase, *, by: Actor) -> None:
    """Its results stay with their runs."""
    row.delete()
    _record(CASE_REMOVED, by, row.flow, [row])


def cases_of(flow: str) -> list[Case]:
    return [Case.model_validate_json(row.line) for row in EvalCase.objects.filter(flow=flow).order_by("id")]


def export_cases(flow: str, *, by: Actor) -> list[str]:
    """Erasure cannot delete an exported file, so an event records which threads it contains."""
    rows = list(EvalCase.objects.filter(flow=flow).order_by("id"))
    if not rows:
        raise Refused(f"{flow} has no cases.")
    _record(CASES_EXPORTED, by, flow, rows)
    return [row.line for row in rows]


def suggested_corrections() -> QuerySet[ReviewRequest]:
    """The first rejected or edited request of each thread that has no correction case yet."""
    corrected = ReviewRequest.objects.filter(Q(status__in=CORRECTIONS) | Q(changed_items__isnull=False))
    earlier = corrected.filter(thread_id=OuterRef("thread_id"), seq__lt=OuterRef("seq"))
    taken = EvalCase.objects.filter(thread_id=OuterRef("thread_id"), is_correction=True)
    return corrected.filter(~Exists(earlier), ~Exists(taken), thread__erased_at=None)


def _record(kind: str, by: Actor, flow: str, rows: Sequence[EvalCase]) -> None:
    threads = sorted({str(row.thread_id) for row in rows if row.thread_id})
    with installation_chain() as chain:
        chain.append(kind, by, {"flow": flow, "cases": len(rows), "threads": threads})


def is_erased(thread_id: UUID | None, *, lock: bool = False) -> bool:
    """False for an unknown thread: a case from a file may name one from another installation."""
    if thread_id is None:
        return False
    threads = Thread.objects.select_for_update() if lock else Thread.objects.all()
    return (
        any(threads.filter(pk=thread_id).values_list("erased_at", flat=True))
        or Tombstone.objects.filter(pk=thread_id).exists()
    )


def has_outcome(status: str, cause: str) -> bool:
    """Whether the flow itself brought a thread to this status, so that a case can expect it."""
    return status in SAVABLE_STATUSES or cause == Cause.LED_TO_CANCEL


def case_from(
    transcript: Transcript, graph: Graph, *, name: str, usual_budget: Budget | None, correction: bool
) -> Case:
    """Build a case. A `correction` stops at the first rejection or edit, and expects a different draft."""
    thread = transcript.thread
    if any(event.kind == Kind.THREAD_MOVED for event in transcript.events):
        raise Refused("This thread was moved between versions, so no one version can run it from its start.")
    if any(event.kind in (Kind.THREAD_PATCHED, Kind.THREAD_FORKED) for event in transcript.events):
        raise Refused("This thread was patched or is a fork, so its inputs alone do not lead to its result.")
    decisions = list(_decisions(transcript))
    if not correction and not has_outcome(thread.status, thread.cause):
        raise Refused(f"This thread is {thread.status.replace('_', ' ')}, so it has no outcome for a case to expect.")
    targets = (event.data["to"] for event in transcript.events if event.kind == Kind.MOVED)
    if not correction and thread.status == Status.CANCELLED and CANCEL not in targets:
        raise Refused("A thread that this one called has cancelled it, and a case runs no child. Save that thread.")
    effects = unreviewed_effects(transcript)
    expected = _cost_limits(transcript) | {
        "unreviewed": sorted({each.node for each in effects if each.objection is None})
    }
    more: dict[str, Any] = {}
    if correction:
        at = next((index for index, each in enumerate(decisions) if each.outcome in CORRECTIONS or each.items), None)
        if at is None:
            raise Refused("No reviewer has rejected or edited anything in this thread.")
        decisions, fix = decisions[:at], decisions[at]
        field = graph.gate(fix.gate).subject
        wanted = essentials_of(fix.edit)
        expected |= {"not_state": {field: fix.subject}, "state": {} if wanted is None else {field: wanted}}
        more["reference"] = {"outcome": fix.outcome, "draft": fix.subject, "edit": fix.edit, "comment": fix.comment}
    else:
        values = plain(transcript.values())
        drafts = [graph.gate(node).subject for node in thread.current_nodes if graph.is_gate(node) and not decisions]
        state = {
            name: kept for name in (*thread.facts, *drafts) if (kept := essentials_of(values.get(name))) is not None
        }
        expected |= {"status": thread.status, "state": state, "path": transcript.path(), "cites": citations_in(values)}
    budget = budget_of(
        {"nanos": thread.budget_nanos, "tokens": thread.budget_tokens, "tool_calls": thread.budget_tool_calls}
    )
    if budget != usual_budget:
        more["budget"] = Ceilings(usd=budget.usd, tokens=budget.tokens, tool_calls=budget.tool_calls)
    manifests = (transcript.manifest(event.seq) for event in transcript.events if event.kind == Kind.GATE_OPENED)
    if learned := {each.gate: float(each.risk.p_error) for each in manifests if each.risk and each.risk.fit}:
        more["learned"] = learned
    return Case(
        name=name,
        flow=thread.flow,
        thread=thread.id,
        input={field: plain_with(value, _as_input) for _, field, value in transcript.inputs() if field in graph.inputs},
        calls=list(abridged(_calls(transcript))),
        decisions=decisions,
        effects=list(_effects(transcript)),
        arrivals=list(_arrivals(transcript)),
        policy_flags=_flags(transcript),
        expect=Expected(**expected),
        **more,
    )


def _as_input(file: Attachment) -> Any:
    """A case holds a small file. It names a large one, and then runs only where its thread is stored."""
    return as_given(file) if file.size <= config().max_value_bytes else plain(to_stored(file))


def _cost_limits(transcript: Transcript) -> dict[str, Any]:
    thread = transcript.thread
    steps = transcript.steps.values()
    # An eval does not run effects, so their calls are not counted.
    tool_calls: dict[str, Any] = {"max_tool_calls": sum(step.tool_calls for step in steps if step.kind not in EFFECTS)}
    if thread.unpriced_calls:
        return tool_calls | {"max_tokens": int((thread.input_tokens + thread.output_tokens) * HEADROOM)}
    return tool_calls | {"max_usd": (from_nanos(thread.cost_nanos) * HEADROOM).quantize(Decimal("1e-6"), ROUND_UP)}


def _calls(transcript: Transcript) -> Iterator[RecordedCall]:
    """The calls of each visit's last attempt. Earlier attempts are omitted, so that outages are not replayed."""
    last = {step.number for step in transcript.visits().values() if step.kind not in EFFECTS}
    answered = answered_calls(transcript)
    for call in (call for call in transcript.calls.values() if call.step in last):
        if call.status == CallStatus.REUSED and call.reused_from:
            yield recorded(transcript, transcript.calls[call.reused_from])
        elif call.number in answered:
            yield recorded(transcript, call)


def _decisions(transcript: Transcript) -> Iterator[Decision]:
    voters: dict[int, list[str]] = {}
    for event in (event for event in transcript.events if event.kind in (Kind.GATE_VOTED, Kind.GATE_DECIDED)):
        opened = event.data["opened"]
        outcome = Outcome(event.data["outcome"])
        voters.setdefault(opened, []).append(event.actor_name)
        if event.kind == Kind.GATE_DECIDED and (Actor(event.actor).is_person or outcome == Outcome.EXPIRED):
            manifest = transcript.manifest(opened)
            subject = plain(transcript.json(manifest.subject.ref))
            written = transcript.changes(transcript.steps[manifest.step])
            claim = event.data.get("items")
            items = ItemChanges.of(claim, transcript.blob) if claim else ItemChanges()
            yield Decision(
                gate=manifest.gate,
                outcome=outcome,
                by=voters[opened] if outcome == Outcome.APPROVED else [event.actor_name],
                comment=transcript.text(event.data["comment_ref"]),
                subject=subject,
                against_policy=manifest.against_policy,
                edit=plain(written[0].value) if outcome == Outcome.EDITED or items else None,
                reject_items=sorted(items.rejected),
                edit_items={at: plain(item) for at, item in items.edited.items()},
                essentials=essentials_of(subject) if outcome == Outcome.APPROVED and not items else None,
            )


def _effects(transcript: Transcript) -> Iterator[Effect]:
    for step in (step for step in transcript.visits().values() if step.kind in (*EFFECTS, NodeKind.CALL)):
        if step.status == StepStatus.COMPLETED:
            yield Effect.model_validate({"node": step.node, "changes": transcript.changes(step)})
        elif step.status == StepStatus.FAILED:
            retry = code_of(step.reason) != Code.DECLINED
            yield Effect(node=step.node, error=Raised(type="NotPerformed", message=transcript.error(step), retry=retry))


def _arrivals(transcript: Transcript) -> Iterator[Arrival]:
    for step in transcript.visits().values():
        if step.kind == NodeKind.WAIT and step.status == StepStatus.COMPLETED:
            brought = transcript.changes(step)
            yield (
                Arrival(wait=step.node, value=plain_with(brought[0].value[0], _as_input))
                if brought
                else Arrival(wait=step.node, timed_out=True)
            )


def _flags(transcript: Transcript) -> list[str]:
    """The policy flags that the first reviewer saw or, with no review, those in the final state."""
    opened = next((event.seq for event in transcript.events if event.kind == Kind.GATE_OPENED), None)
    shown = (
        [transcript.json(each.ref) for each in transcript.manifest(opened).evidence] if opened else transcript.values()
    )
    return list(dict.fromkeys(flag for policy in policies_in(shown) for flag in policy["flags"]))


def _objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _objects_in(part)


def policies_in(value: Any) -> list[dict[str, Any]]:
    return [each for each in _objects_in(value) if each.keys() >= {"allowed", "reason", "version", "flags"}]


def sources_in(value: Any) -> set[str]:
    """The sources of the passages inside `value`."""
    return {str(each["source"]) for each in _objects_in(value) if each.keys() >= {"source", "text", "snapshot"}}


def citations_in(value: Any) -> list[str]:
    """The sources listed under any key called `citations`, as strings or as objects with a `source`."""
    cited = (item for each in _objects_in(value) if isinstance(each.get(CITATIONS), list) for item in each[CITATIONS])
    return list(dict.fromkeys(str(item.get("source") if isinstance(item, dict) else item) for item in cited))


def essentials_of(value: Any) -> Any:
    """The parts that must not change when a model rewords its answer, such as amounts and labels."""
    if isinstance(value, dict):
        parts = {key: essentials_of(part) for key, part in value.items() if key != CITATIONS}
        return {key: kept for key, kept in parts.items() if kept is not None} or None
    if isinstance(value, list):
        # Items are compared by position, so an object with no essentials keeps its place.
        items = [essentials_of(item) or {} if isinstance(item, dict) else essentials_of(item) for item in value]
        return None if None in items or all(item == {} for item in items) else items
    return None if isinstance(value, str) and len(value.split()) != 1 else value


def mismatches(expected: Any, actual: Any, name: str) -> Iterator[tuple[str, Any, Any]]:
    """The name, expected and actual value of each mismatch. Only keys in `expected` are compared."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in without_call_id(expected):
            yield from mismatches(expected[key], actual.get(key), f"{name}.{key}" if name else key)
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from mismatches(*pair, f"{name}[{index}]")
    elif expected != actual and not _same_number(expected, actual):
        yield name, expected, actual


def without_call_id(value: Any) -> Any:
    """A provider gives each call of a tool a new id."""
    is_call = isinstance(value, dict) and {"tool", "id"} <= value.keys() <= ToolCall.model_fields.keys()
    return {key: part for key, part in value.items() if key != "id"} if is_call else value


def _same_number(one: Any, other: Any) -> bool:
    """A Decimal is stored as text, so 45 equals "45.00". An id such as "007" is not a number."""
    return all(_NUMBER.fullmatch(str(each)) for each in (one, other)) and Decimal(str(one)) == Decimal(str(other))


class Unreviewed(NamedTuple):
    node: str
    objection: str | None  # the reason of a policy that refused it


class _Seen(NamedTuple):
    """What a branch has seen so far."""

    is_reviewed: bool
    objections: dict[str, str | None]  # by field

    def after(self, outcome: str | None, changes: list[Change]) -> "_Seen":
        is_reviewed = self.is_reviewed if outcome is None else outcome in (Outcome.APPROVED, Outcome.REJECTED)
        objections = dict(self.objections)
        for verb, field, value in changes:
            found = next((policy["reason"] for policy in policies_in(value) if not policy["allowed"]), None)
            if verb != Verb.APPEND or objections.get(field) is None:
                objections[field] = found
            is_reviewed &= found is None
        return _Seen(is_reviewed, objections)


def unreviewed_effects(transcript: Transcript) -> Iterator[Unreviewed]:
    """A step is seen by its own branch and those above it. A new branch starts from what was seen at its split."""
    visits = transcript.visits()
    decided = _decided_by_people(transcript)
    seen = {patches.ROOT: _Seen(is_reviewed=False, objections={})}  # by path
    at_split: dict[str, _Seen] = {}
    for place in sorted(visits, key=patches.order):
        step, paths = visits[place], [patches.path_of(place)]
        while paths[-1] != patches.ROOT:
            paths.append(patches.parent_path(paths[-1]))
        for above, path in pairwise(reversed(paths)):
            seen.setdefault(path, at_split.setdefault(patches.path_of(path), seen[above]))
        if step.kind in EFFECTS and not (own := seen[paths[0]]).is_reviewed:
            yield Unreviewed(step.node, next((each for each in own.objections.values() if each is not None), None))
        changes = transcript.changes(step)
        for path in paths:
            seen[path] = seen[path].after(decided.get(place), changes)


def _decided_by_people(transcript: Transcript) -> dict[str, str]:
    decisions = (event for event in transcript.events if event.kind == Kind.GATE_DECIDED)
    return {
        transcript.manifest(event.data["opened"]).place: event.data["outcome"]
        for event in decisions
        if Actor(event.actor).is_person
    }
