"""Why one thread cost more than another. The causes add up to the difference, to the nano-dollar."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from audit.explorer.charges import charges_of
from audit.explorer.index import tags
from workflow.models import Call, Thread
from workflow.rules.spending import MODEL
from workflow.web.formats import count_of

_NOTICEABLE = 0.05  # a change in length, as a share of it


class Cause(NamedTuple):
    title: str
    node: str
    nanos: int  # more than the other thread; negative where it is less
    detail: str


@dataclass
class Spending:
    """One thread's calls at one node."""

    calls: list[Call] = field(default_factory=list)  # of each visit's first attempt that had an answer
    retried: list[Call] = field(default_factory=list)
    lost: list[Call] = field(default_factory=list)
    visits: dict[str, int] = field(default_factory=dict)  # each visit's place, and that attempt

    @property
    def models(self) -> str:
        return " and ".join(sorted({call.model for call in self.calls if call.model}))

    @property
    def prompts(self) -> str:
        return " and ".join(sorted({tags.prompt_of(call) for call in self.calls} - {""}))

    def mean(self, tokens: str) -> int:
        counts = [getattr(call, tokens) for call in self.calls if call.kind == MODEL]
        return round(sum(counts) / len(counts)) if counts else 0


def causes(thread: Thread, usual: Thread) -> list[Cause]:
    """The largest first."""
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
        if charge.purpose == tags.LOST:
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
        yield Cause("Another path" if cost else "A node that it did without", node, cost - usual_cost, visits)
        return
    # What it would have cost at the other thread's price for a visit, and then at its price for a call.
    by_visits = usual_cost * len(ours.visits) // len(theirs.visits)
    by_calls = usual_cost * len(ours.calls) // len(theirs.calls)
    yield Cause(f"{'Extra' if by_visits > usual_cost else 'Fewer'} {visit}s", node, by_visits - usual_cost, visits)
    calls = _against(len(ours.calls), len(theirs.calls), "call")
    yield Cause(
        f"{'More' if by_calls > by_visits else 'Fewer'} calls in each {visit}", node, by_calls - by_visits, calls
    )
    title, detail = _about_each_call(ours, theirs, is_dearer=cost > by_calls)
    yield Cause(title, node, cost - by_calls, detail)


def _about_each_call(ours: Spending, theirs: Spending, *, is_dearer: bool) -> tuple[str, str]:
    lengths = {
        "prompt": (ours.mean("input_tokens"), theirs.mean("input_tokens")),
        "reply": (ours.mean("output_tokens"), theirs.mean("output_tokens")),
    }
    notes = [f"a {part} of {_against(*pair, 'token')}" for part, pair in lengths.items() if pair[0] != pair[1]]
    if ours.prompts != theirs.prompts:
        notes.append(f"{ours.prompts or 'no prompt'} against {theirs.prompts or 'none'}")
    if ours.models != theirs.models:
        return "Another model", "; ".join([f"{ours.models or 'none'} against {theirs.models or 'none'}", *notes])
    if any(call.cost_nanos is None for call in (*ours.calls, *theirs.calls)):
        return "Unknown prices", "some of these calls have no price"

    sign = 1 if is_dearer else -1
    growth = {part: sign * (mine - usual) / max(usual, 1) for part, (mine, usual) in lengths.items()}
    parts = [part for part in growth if growth[part] > _NOTICEABLE] or [part for part in growth if growth[part] > 0]
    if not parts:
        return "Another price", "; ".join(notes) or "the same tokens, at other rates or with other caching"
    return f"A {'longer' if is_dearer else 'shorter'} {' and '.join(parts)}", "; ".join(notes)


def _cost(calls: list[Call]) -> int:
    return sum(call.cost_nanos or 0 for call in calls)


def _against(mine: int, usual: int, noun: str) -> str:
    return f"{count_of(mine, noun)} against {usual:,}"
