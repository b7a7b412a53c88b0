"""Taking and releasing the permits of limits. `workflow/store/limits.py` counts them, and orders the waiters."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from workflow.definition.graph import LimitSpec
from workflow.definition.limits import defined_limits
from workflow.machine.enums import JobKind, Phase
from workflow.machine.reasons import Code
from workflow.machine.state import BranchRecord, Limiter, Need, ThreadState, Ticket
from workflow.machine.steps import Job, Worker, holder_name
from workflow.machine.transitions import defer


def needs_of(limits: Iterable[LimitSpec], keys: Mapping[str, str]) -> list[Need]:
    """`keys` has the keyed hash of each key, by its limit's name."""
    needs = []
    for limit in limits:
        need = partial(Need, name=limit.name, key=keys.get(limit.name, ""))
        if limit.at_once:
            needs.append(need(size=limit.at_once))
        if limit.rate:
            needs.append(need(size=limit.rate, seconds=limit.per_seconds))
    return needs


def ask_for_keys(state: ThreadState, branch: BranchRecord) -> None:
    """A key is computed by the flow's code, which no rule may run. A job of its own does that before the attempt."""
    known = branch.state.visit.limit_keys
    if any(limit.is_keyed and limit.name not in known for limit in state.node(branch).limits.shared):
        branch.task = JobKind.LIMIT_KEYS
        state.save_branch(branch)


def take_for_job(state: ThreadState, branch: BranchRecord, worker: Worker, *, step: int | None) -> bool:
    """Take all that a branch's next job needs, or take nothing and defer the branch until all of it is free."""
    limits, visit = state.node(branch).limits.shared, branch.state.visit
    if visit.needs_of_call and not _are_defined(visit.needs_of_call):
        visit.needs_of_call = ()  # the node runs again, and its call asks as the code now defines the limit
    if not (limits or visit.needs_of_call or visit.in_line_since) or (limiter := _limiter(state)) is None:
        return True
    name = f"{state.thread.id}/{branch.place}"
    if not (limits or visit.needs_of_call):
        limiter.leave(name)
        return True
    visit.in_line_since = visit.in_line_since or state.now
    holder = holder_name(worker.name, branch.place, branch.task, step)
    ticket = Ticket(name, holder, branch, visit.in_line_since)
    if full := limiter.take(ticket, needs_of(limits, visit.limit_keys), spare=visit.needs_of_call):
        defer(state, branch, Code.AWAITS_LIMIT(full), None)
    return not full


def _are_defined(needs: Iterable[Need]) -> bool:
    defined = needs_of(defined_limits.copy(), {})
    return all(replace(need, key="") in defined for need in needs)


def take_for_call(state: ThreadState, job: Job, ticket_name: str, needs: Sequence[Need]) -> str | None:
    """Returns the name of a limit that has no room. The call then stays in line until its job releases its permits."""
    if (limiter := _limiter(state)) is None:
        return None
    branch = state.branches[job.path]
    since = branch.state.visit.in_line_since or state.current_step(branch).started_at
    return limiter.take(Ticket(ticket_name, job.holder, branch, since), needs, spare=())


def ask_again(state: ThreadState, path: str) -> None:
    """Have a waiting branch ask for its limits as the code now defines them. It keeps its place in line."""
    if (branch := state.branch(path)) and branch.phase == Phase.READY and branch.due_at is None:
        state.set_phase(branch, Phase.READY, state.now)


def release(state: ThreadState, holder: str, *, ticket_name: str | None = None) -> None:
    """Release all of a job's permits, or those of one of its calls."""
    if (limiter := _limiter(state)) is None:
        return
    for thread_id, path in limiter.release(holder, ticket_name):
        # The limiter has made the branch's row due. If this commit writes that row too, it must say the same.
        branch = state.branches.get(path) if thread_id == state.thread.id else None
        if branch and branch.phase == Phase.READY and branch.due_at is None:
            state.set_phase(branch, Phase.READY, state.now)


def _limiter(state: ThreadState) -> Limiter | None:
    """A simulation has none, and no limit applies in it. A worker without one applies the rule again, with one."""
    state.changeset.lacks_limiter = state.limiter is None
    return state.limiter
