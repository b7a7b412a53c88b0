"""The first step at which a replay parts from its thread."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from workflow.definition.stored_json import labelled, tag_of
from workflow.rules.patches import Change
from workflow.rules.records import StepRecord
from workflow.rules.words import StepStatus
from workflow.simulation.transcript import Edge, Transcript

ABSENT: Any = object()
SHOWN = 160


@dataclass(frozen=True)
class Difference:
    step: int | None  # the recorded step's number; None for the thread as a whole
    node: str
    visit: int
    how: list[str]

    def __str__(self) -> str:
        visit = f", visit {self.visit}" if self.visit > 1 else ""
        return f"step {self.step} ({self.node}{visit})" if self.step else self.node


def first_difference(then: Transcript, now: Transcript, notes: Mapping[str, str]) -> Difference | None:
    """`notes` says, by place, why the replay could not go on there."""
    replayed = now.visits()
    ways_then = _ways_out(then)
    ways_now = _ways_out(now)
    unfinished = None
    for place, step in then.visits().items():
        again = replayed.get(place)
        if place in notes:
            how = [notes[place]]
        elif again is None or again.node != step.node or (again.status == StepStatus.RUNNING != step.status):
            # Held up by a difference elsewhere, which is the better thing to name if it is found.
            unfinished = unfinished or _at(step, ["the replay did not get to it"])
            continue
        else:
            how = [*_outcome(then, step, now, again), *_way(ways_then.get(place), ways_now.get(place))]
        if how:
            return _at(step, how)
    # Edges that no step leaves by: from START, into a branch, and past a node that is at its cap of visits.
    for place in (place for place in ways_then | ways_now if place not in then.visits()):
        edges = ways_then.get(place), ways_now.get(place)
        if how := list(_way(*edges)):
            return Difference(None, f"the way out of {next(filter(None, edges)).source}", 1, how)
    return unfinished or _ending(then, now)


def _changed_values(then: Any, now: Any, name: str) -> Iterator[str]:
    if tag_of(now) and not tag_of(then) and then is not ABSENT:
        # What was stored without a tag says nothing of the zone or class, so just the value can be compared.
        yield from _changed_values(then, now["value"], name)
    elif isinstance(then, dict) and isinstance(now, dict) and bool(tag_of(then)) == bool(tag_of(now)):
        for key in then | now:
            yield from _changed_values(then.get(key, ABSENT), now.get(key, ABSENT), f"{name}.{key}" if name else key)
    elif ABSENT in (then, now) or exactly(then) != exactly(now):
        if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
            for index, pair in enumerate(zip(then, now, strict=True)):
                yield from _changed_values(*pair, f"{name}[{index}]")
        else:
            yield f"{name} was {shown(then)}, and is now {shown(now)}"


def exactly(value: Any) -> str:
    """A text that two JSON values share only if they are the same. With `==`, true is 1 and 1 is 1.0."""
    return json.dumps(value, sort_keys=True)


def shown(value: Any) -> str:
    text = "not set" if value is ABSENT else to_json(labelled(value)).decode()
    return text if len(text) <= SHOWN else f"{text[:SHOWN]}..."


def _at(step: StepRecord, how: list[str]) -> Difference:
    return Difference(step.number, step.node, step.visit, how)


def _ways_out(transcript: Transcript) -> dict[str, Edge]:
    """A fork's own is its join. Where a thread was retried, the last one counts."""
    return {edge.place: edge for edge in transcript.edges()}


def _outcome(then: Transcript, step: StepRecord, now: Transcript, again: StepRecord) -> Iterator[str]:
    if (step.status == StepStatus.COMPLETED) != (again.status == StepStatus.COMPLETED):
        yield f"it {_fate(then, step)}, and now it {_fate(now, again)}"
    else:
        yield from _changed_values(_written(then.changes(step)), _written(now.changes(again)), "")


def _fate(transcript: Transcript, step: StepRecord) -> str:
    if step.status in (StepStatus.COMPLETED, StepStatus.WAITING):
        return "completed" if step.status == StepStatus.COMPLETED else "waits"
    return ": ".join(filter(None, [step.reason or f"is {step.status}", transcript.error(step)]))


def _written(changes: list[Change]) -> dict[str, Any]:
    by_field: dict[str, list[Any]] = {}
    for _, field, value in changes:
        by_field.setdefault(field, []).append(value)
    return {field: values[0] if len(values) == 1 else values for field, values in by_field.items()}


def _way(then: Edge | None, now: Edge | None) -> Iterator[str]:
    if then and then.label == "join" and now is None:
        return  # one of its branches has more to say
    if (then and then[:3]) != (now and now[:3]):
        was, is_now = (f"to {edge.target} ({edge.label})" if edge else "nowhere" for edge in (then, now))
        yield f"it led {was}, and now leads {is_now}" + (f": {now.because}" if now and now.because else "")


def _ending(then: Transcript, now: Transcript) -> Difference | None:
    was = then.values()
    how = list(_changed_values(was, {name: value for name, value in now.values().items() if name in was}, ""))
    if then.thread.status != now.thread.status:
        how.append(f"it was {then.thread.status}, and is now {now.thread.status}: {now.thread.reason}")
    return Difference(None, "the end of the thread", 1, how) if how else None
