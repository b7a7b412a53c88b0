"""Pages that compare threads: two threads side by side, and one thread's cost against its flow's median."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any, NamedTuple
from uuid import UUID

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import reverse
from django.views.decorators.http import require_safe

from audit.index import update
from audit.index.update import catch_up_briefly, charges_of, order_of
from audit.models import ThreadEntry
from audit.replay import exactly
from workflow.errors import Refused, Unverified
from workflow.machine.budgets import MODEL
from workflow.machine.enums import Kind, Status
from workflow.models import Call, Event, Thread
from workflow.store import queries
from workflow.text import count_of
from workflow.web.pagination import paginate
from workflow.web.permissions import AUDITORS, open_content, requires
from workflow.web.views.threads import NodeTotal, explain, folded_as, node_totals, open_thread, picture_of

_MIN_LENGTH_CHANGE = 0.05  # the smallest relative change in tokens that counts as a cause
_MOVES_COMPARED = 200
_ID_START = re.compile(r"[0-9a-f]{8,32}")
_MEDIAN_SAMPLE_SIZE = 500


class Cause(NamedTuple):
    title: str
    node: str
    nanos: int  # the difference from the other thread; negative if cheaper
    detail: str


@dataclass
class Spending:
    """One thread's calls at one node."""

    calls: list[Call] = field(default_factory=list)  # of each visit's first attempt that had an answer
    retried: list[Call] = field(default_factory=list)
    lost: list[Call] = field(default_factory=list)
    visits: dict[str, int] = field(default_factory=dict)  # each visit's place, to the number of that attempt

    @property
    def models(self) -> str:
        return " and ".join(sorted({call.model for call in self.calls if call.model}))

    @property
    def prompts(self) -> str:
        return " and ".join(sorted({update.prompt_of(call) for call in self.calls} - {""}))

    def mean(self, tokens: str) -> int:
        counts = [getattr(call, tokens) for call in self.calls if call.kind == MODEL]
        return round(sum(counts) / len(counts)) if counts else 0


class Move(NamedTuple):
    event: Event
    reason: str


class Median(NamedTuple):
    thread: Thread
    among: int


@requires(*AUDITORS)
@require_safe
def compare(request: HttpRequest) -> HttpResponse:
    typed = [text for text in request.GET.getlist("thread") if text.strip()]
    context: dict[str, Any] = {"typed": [*typed, "", ""][:2]}
    try:
        if len(typed) > 2:
            raise Refused(f"Choose two threads to compare, not {len(typed)}.")
        pair = [_find(text) for text in typed]
    except Refused as refusal:
        return render(request, "vidima/audit/timeline/compare.html", context | {"refusal": refusal}, status=400)
    if len(pair) == 2:
        context |= _side_by_side(pair, open_content(request, "comparison", threads=[str(each.id) for each in pair]))
    return render(request, "vidima/audit/timeline/compare.html", context)


def _find(text: str) -> Thread:
    """Find a thread by its id, or by a prefix of it."""
    digits = text.strip().lower().replace("-", "")
    if not _ID_START.fullmatch(digits):
        raise Refused("Give a thread's id, or at least its first 8 characters.")
    between = (UUID(digits.ljust(32, "0")), UUID(digits.ljust(32, "f")))
    found = list(Thread.objects.select_related("definition").filter(id__range=between)[:2])
    if len(found) != 1:
        raise Refused(f"{'Several threads have' if found else 'No thread has'} an id that starts with {digits[:8]}.")
    return found[0]


def _side_by_side(pair: list[Thread], readable: bool) -> dict[str, Any]:
    totals = [node_totals(thread) for thread in pair]
    moves = [_moves(thread, readable) for thread in pair]
    visited = dict.fromkeys(move.event.data["to"] for side in moves for move in side)
    nodes = [name for name in {**visited, **totals[0], **totals[1]} if name in totals[0] or name in totals[1]]
    return {
        "pair": pair,
        "readable": readable,
        "pictures": [_picture(thread) for thread in pair],
        "models": [_models(thread) for thread in pair],
        "stand_in": any(thread.calls.filter(stand_in=True).exists() for thread in pair),
        "nodes": [(name, [side.get(name, NodeTotal()) for side in totals]) for name in nodes],
        "moves": _aligned(*moves),
        "moves_cut_at": _MOVES_COMPARED if _MOVES_COMPARED in map(len, moves) else None,
        **(_states(pair) if readable else {}),
    }


def _picture(thread: Thread) -> str:
    timeline = reverse("vidima_audit:timeline", args=[thread.id])
    return picture_of(thread, lambda node: f"{timeline}?node={node}")


def _models(thread: Thread) -> list[tuple[str, str, str]]:
    return sorted(thread.calls.filter(kind=MODEL).values_list("name", "version", "model").distinct())


def _moves(thread: Thread, readable: bool) -> list[Move]:
    """Parallel branches are listed in their declared order, whatever their timing."""
    events = list(Event.objects.filter(chain=thread.id, kind=Kind.MOVED).order_by("seq")[:_MOVES_COMPARED])
    events.sort(key=lambda event: order_of(event.data))
    reasons = explain(thread, events) if readable else {}
    return [Move(event, reasons.get(event.seq, "")) for event in events]


def _aligned(left: list[Move], right: list[Move]) -> list[tuple[bool, tuple[Move | None, ...]]]:
    """Rows of whether the two agree, and the move of each."""
    ours, theirs = (
        [(move.event.data["from"], move.event.data["label"], move.event.data["to"]) for move in side]
        for side in (left, right)
    )
    changes = SequenceMatcher(a=ours, b=theirs, autojunk=False).get_opcodes()
    return [
        (verb == "equal", row)
        for verb, start, end, other_start, other_end in changes
        for row in zip_longest(left[start:end], right[other_start:other_end])
    ]


def _states(pair: list[Thread]) -> dict[str, Any]:
    try:
        left, right = (queries.state_of(thread) for thread in pair)
    except Unverified as fault:
        return {"fault": str(fault)}
    values = {name: (left.get(name), right.get(name)) for name in left | right}
    same = [name for name in left if name in right and exactly(left[name]) == exactly(right[name])]
    return {
        "differing": [
            (
                name,
                [
                    (value, folded_as(value), thread, name in state)
                    for value, thread, state in zip(both, pair, (left, right), strict=True)
                ],
            )
            for name, both in values.items()
            if name not in same
        ],
        "same": same,
    }


@requires(*AUDITORS)
@require_safe
def cost(request: HttpRequest, thread_id: UUID) -> HttpResponse:
    thread, head = open_thread(request, thread_id, "cost")
    page = paginate(request, thread.calls.all(), ["number"])
    steps = {step.number: step for step in thread.steps.filter(number__in={call.step for call in page.rows})}
    context: dict[str, Any] = {"page": page, "calls": [(call, steps.get(call.step)) for call in page.rows]}
    if median := _median(thread.flow):
        found = causes(thread, median.thread)
        usual = median.thread.cost_nanos
        largest = max((abs(cause.nanos) for cause in found), default=1)
        context |= {
            "median": median,
            "causes": [(cause, f"{abs(cause.nanos) / largest:.2%}") for cause in found],
            "difference": thread.cost_nanos - usual,
            "times": f"{thread.cost_nanos / usual:,.1f}" if usual else "",
        }
    return render(request, "vidima/audit/timeline/cost.html", head | context)


def _median(flow: str) -> Median | None:
    """The median by cost of the flow's latest completed threads with known cost. In an even count, the lower."""
    catch_up_briefly()
    completed = ThreadEntry.objects.filter(flow=flow, status=Status.COMPLETED, unpriced_calls=0)
    costs = sorted(
        completed.order_by("-created_at").values_list("cost_nanos", "created_at", "id")[:_MEDIAN_SAMPLE_SIZE]
    )
    thread = Thread.objects.filter(id=costs[(len(costs) - 1) // 2][-1]).first() if costs else None
    return Median(thread, len(costs)) if thread else None


def causes(thread: Thread, usual: Thread) -> list[Cause]:
    """Split the difference in cost between two threads into causes that sum to it exactly, largest first."""
    ours, theirs = _spending(thread), _spending(usual)
    mapped = set(thread.steps.filter(item__isnull=False).values_list("node", flat=True).distinct())
    found = [
        cause
        for node in sorted({*ours, *theirs})
        for cause in _at_node(node, ours[node], theirs[node], "item" if node in mapped else "round")
    ]
    return sorted((cause for cause in found if cause.nanos), key=lambda cause: -cause.nanos)


def _spending(thread: Thread) -> defaultdict[str, Spending]:
    nodes: defaultdict[str, Spending] = defaultdict(Spending)
    for charge in charges_of([thread.id]):
        node = nodes[charge.node]
        if charge.purpose == update.LOST:
            node.lost.append(charge.call)
        elif node.visits.setdefault(charge.place, charge.attempt) == charge.attempt:
            node.calls.append(charge.call)
        else:
            node.retried.append(charge.call)
    return nodes


def _at_node(node: str, ours: Spending, theirs: Spending, visit: str) -> Iterator[Cause]:
    for more, fewer, mine, usual in (
        ("Retries", "Fewer retries", ours.retried, theirs.retried),
        ("Lost calls", "Fewer lost calls", ours.lost, theirs.lost),
    ):
        extra = _cost(mine) - _cost(usual)
        yield Cause(more if extra > 0 else fewer, node, extra, _against(len(mine), len(usual), "call"))

    cost, usual_cost = _cost(ours.calls), _cost(theirs.calls)
    visits = _against(len(ours.visits), len(theirs.visits), visit)
    if not ours.calls or not theirs.calls:
        yield Cause("Another path" if cost else "A skipped node", node, cost - usual_cost, visits)
        return
    # The cost at the other thread's price per visit, and at its price per call.
    by_visits = usual_cost * len(ours.visits) // len(theirs.visits)
    by_calls = usual_cost * len(ours.calls) // len(theirs.calls)
    yield Cause(f"{'Extra' if by_visits > usual_cost else 'Fewer'} {visit}s", node, by_visits - usual_cost, visits)
    calls = _against(len(ours.calls), len(theirs.calls), "call")
    yield Cause(
        f"{'More' if by_calls > by_visits else 'Fewer'} calls in each {visit}", node, by_calls - by_visits, calls
    )
    title, detail = _about_each_call(ours, theirs, costs_more=cost > by_calls)
    yield Cause(title, node, cost - by_calls, detail)


def _about_each_call(ours: Spending, theirs: Spending, *, costs_more: bool) -> tuple[str, str]:
    lengths = {
        "prompt": (ours.mean("input_tokens"), theirs.mean("input_tokens")),
        "reply": (ours.mean("output_tokens"), theirs.mean("output_tokens")),
    }
    notes = [f"an average {part} of {_against(*pair, 'token')}" for part, pair in lengths.items() if pair[0] != pair[1]]
    if ours.prompts != theirs.prompts:
        notes.append(f"{ours.prompts or 'no prompt'} against {theirs.prompts or 'none'}")
    if ours.models != theirs.models:
        return "Another model", "; ".join([f"{ours.models or 'none'} against {theirs.models or 'none'}", *notes])
    if any(call.cost_nanos is None for call in (*ours.calls, *theirs.calls)):
        return "Unknown prices", "some of these calls have no price"

    sign = 1 if costs_more else -1
    growth = {part: sign * (mine - usual) / max(usual, 1) for part, (mine, usual) in lengths.items()}
    parts = [part for part in growth if growth[part] > _MIN_LENGTH_CHANGE] or [
        part for part in growth if growth[part] > 0
    ]
    if not parts:
        return "Another price", "; ".join(notes) or "the same tokens, at other rates or with other caching"
    return f"A {'longer' if costs_more else 'shorter'} {' and '.join(parts)}", "; ".join(notes)


def _cost(calls: list[Call]) -> int:
    return sum(call.cost_nanos or 0 for call in calls)


def _against(mine: int, usual: int, noun: str) -> str:
    return f"{count_of(mine, noun)} against {usual:,}"
