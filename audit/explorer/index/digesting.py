"""Reading threads, and working out their rows in the index."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from audit.explorer.charges import Charge, charges_of
from audit.explorer.index import tags
from audit.explorer.index.paths import path_of
from audit.explorer.index.sums import COSTS
from audit.models.index import Path, ThreadCost, ThreadEntry, ThreadTag
from workflow.models import Event, Thread
from workflow.rules.actors import SWEEPER
from workflow.rules.words import Kind


@dataclass
class Digest:
    entries: list[ThreadEntry] = field(default_factory=list)
    costs: list[ThreadCost] = field(default_factory=list)
    tags: list[ThreadTag] = field(default_factory=list)
    paths: dict[str, Path] = field(default_factory=dict)
    choices: set[tuple[str, str]] = field(default_factory=set)


def digest(thread_ids: Collection[UUID]) -> Digest:
    """Of those threads that still exist."""
    # The threads are read first: one that moves meanwhile is then found to be out of date, and is read again.
    threads = list(Thread.objects.filter(id__in=thread_ids))
    charges, moves, reviewers = defaultdict(list), defaultdict(list), defaultdict(set)
    for charge in charges_of(thread_ids):
        charges[charge.call.thread_id].append(charge)
    events = Event.objects.filter(chain__in=thread_ids)
    for chain, data in events.filter(kind=Kind.MOVED).values_list("chain", "data"):
        moves[chain].append(data)
    answers = events.filter(kind__in=[Kind.GATE_VOTED, Kind.GATE_DECIDED]).exclude(actor=SWEEPER.id)
    for chain, actor, name in answers.values_list("chain", "actor", "actor_name"):
        reviewers[chain].add(name or actor)

    found = Digest()
    for thread in threads:
        _add(found, thread, path_of(thread, moves[thread.id]), charges[thread.id], reviewers[thread.id])
    return found


def _add(found: Digest, thread: Thread, path: Path, charges: list[Charge], reviewers: set[str]) -> None:
    day = thread.created_at.astimezone(UTC).date()
    filed = {"day": day, "flow": thread.flow, "version": thread.version, "status": thread.status}
    costs = [ThreadCost(thread_id=thread.id, **row) for row in COSTS.total(_line(each, filed) for each in charges)]
    entry = ThreadEntry(
        id=thread.id,
        seq=thread.seq,
        path=path.id,
        created_at=thread.created_at,
        cost_nanos=sum(line.cost_nanos for line in costs),
        unpriced_calls=sum(line.unpriced_calls for line in costs),
        unsettled=any(line.purpose == tags.LOST for line in costs),
        **filed,
    )
    facts = {} if thread.erased_at else thread.facts
    named = {(tags.REVIEWER, name) for name in reviewers}
    named |= {pair for line in costs if line.model for pair in ((tags.MODEL, line.model), (tags.PROMPT, line.prompt))}
    had = {line.purpose for line in costs if line.purpose != tags.FIRST}
    if entry.unpriced_calls:
        had.add(tags.UNPRICED)
    spelled = {tags.tag(*pair) for pair in named} | {tags.tag(tags.HAD, each) for each in had}
    spelled |= {tags.fact_tag(*fact) for fact in tags.fact_values(facts)}

    found.entries.append(entry)
    found.costs += costs
    found.tags += [ThreadTag(thread_id=thread.id, tag=tag) for tag in spelled]
    found.paths[path.id] = path
    found.choices |= named | {(tags.FACT, name) for name in facts}


def _line(charge: Charge, filed: dict[str, Any]) -> SimpleNamespace:
    call = charge.call
    return SimpleNamespace(
        **filed,
        node=charge.node,
        model=call.model,
        prompt=tags.prompt_of(call),
        stand_in=call.stand_in,
        purpose=charge.purpose,
        calls=1,
        cost_nanos=call.cost_nanos or 0,
        unpriced_calls=int(call.cost_nanos is None),
        input_tokens=call.input_tokens,
        output_tokens=call.output_tokens,
    )
