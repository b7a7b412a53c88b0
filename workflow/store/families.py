"""The effects that a thread's relatives have run: its source, its forks, and theirs.

A worker asks after it has committed its own claim. Of two threads that race, at least one therefore sees the other.
"""

from collections.abc import Collection, Iterator
from uuid import UUID

from workflow.definition.graph import EFFECTS, Graph
from workflow.machine import forks
from workflow.machine.enums import Kind
from workflow.machine.state import StepRecord, ThreadRecord
from workflow.machine.steps import Job
from workflow.models import Branch, Event, Step, Thread
from workflow.runtime.children import nodes_under
from workflow.store.call_tree import ancestors, descendants
from workflow.store.queries import code_for, records
from workflow.store.transaction import snapshot


def reason_to_hold(thread: ThreadRecord, graph: Graph, job: Job) -> str | None:
    """Why this effect must wait for a person."""
    visit = job.state.visit
    undoes = visit.undoes.step if visit.undoes else None
    return forks.unanswered(reasons_to_hold(thread, graph, job.node.name, undoes=undoes), visit)


def reasons_to_hold(thread: Thread | ThreadRecord, graph: Graph, node: str, *, undoes: int | None) -> Iterator[str]:
    """`undoes` is the step that the node undoes. A child is compared with the children of its top's relatives."""
    if not (thread.family or thread.parent_id):
        return
    above: list[Thread | ThreadRecord] = [*ancestors(thread.parent_id)]
    top = above[-1] if above else thread
    if top.family is None:
        return
    relatives, flow_of = [], dict[UUID, str]()
    for each in records(ThreadRecord, Thread.objects.filter(family=top.family).exclude(id=top.id)):
        flows = {each.id: each.flow, **dict(descendants(each.id).values_list("id", "flow"))}
        flow_of |= flows
        relatives.append(forks.Relative(each.id, each.is_abandoned, taken_over(each.id), performed_by(list(flows))))

    if undoes:
        (effect,) = records(StepRecord, Step.objects.filter(thread_id=thread.id, number=undoes))
        step = _calling_step(top.id, [thread.id, *(each.id for each in above)][-2]) if above else effect.number
        if reason := forks.reason_to_keep(effect, top.id, step, relatives):
            yield reason
    known = nodes_under(code) if (code := code_for(top.definition_id)) else set()
    performed = (step for each in relatives for step in each.performed)
    others = forks.comparable(performed, flow_of, thread.flow, node, known)
    visited = Step.objects.filter(thread_id=thread.id, kind__in=EFFECTS).values_list("node", flat=True)
    if others and (reason := forks.reason_to_hold(graph, node, others, taken_over(thread.id), set(visited))):
        yield reason


def _calling_step(parent: UUID, child: UUID) -> int:
    link = Event.objects.get(chain=child, seq=1).data["parent"]
    return int(Event.objects.get(chain=parent, seq=link["seq"]).data["step"])


def taken_over(thread_id: UUID) -> dict[UUID, int]:
    """For its source, and for each earlier source, the step before which their history is this thread's too."""
    steps: dict[UUID, int] = {}
    while event := Event.objects.filter(chain=thread_id, seq=2, kind=Kind.THREAD_FORKED).first():
        if (thread_id := UUID(event.data["source"])) in steps:
            break  # only in a damaged record
        steps[thread_id] = event.data["step"]
    return steps


def performed_by(thread_ids: Collection[UUID]) -> list[StepRecord]:
    attempts = Step.objects.filter(thread_id__in=thread_ids, kind__in=EFFECTS).order_by("thread_id", "number")
    branches = Branch.objects.filter(thread_id__in=thread_ids).values_list("thread_id", "place", "state")
    with snapshot():
        in_doubt = {(id, place) for id, place, state in branches if state.get("visit", {}).get("in_doubt")}
        return forks.performed(records(StepRecord, attempts), in_doubt)


def forks_of(thread_id: UUID) -> list[Thread]:
    """Its forks and theirs, each before its own. They are found by events, because a row could have been changed."""
    ids = [thread_id]
    for each in ids:
        started = Event.objects.filter(chain=each, kind=Kind.FORK_STARTED).values_list("data", flat=True)
        ids += [fork for data in started if (fork := UUID(data["fork"])) not in ids]
    return list(Thread.objects.filter(id__in=ids[1:]).order_by("created_at"))
