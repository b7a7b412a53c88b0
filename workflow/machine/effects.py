"""Effects whose outcome is unknown: holding them, probing them, recording late results, and an admin's answer."""

from dataclasses import dataclass

from workflow.errors import Refused
from workflow.machine import gates, patches
from workflow.machine.chain import EventRecord
from workflow.machine.enums import (
    WORKER,
    Actor,
    Answer,
    Cause,
    JobKind,
    Kind,
    Phase,
    Priority,
    StepStatus,
    checked_comment,
)
from workflow.machine.reasons import Code, Explanation, code_of
from workflow.machine.state import BranchRecord, StepRecord, ThreadState, Visit
from workflow.machine.steps import Done, Failed, Job, Result, close_step, restate_step
from workflow.machine.transitions import fall_back, leave, queue
from workflow.signing.envelopes import sign


@dataclass(frozen=True, kw_only=True)
class Settlement:
    by: Actor
    authenticated: str
    answer: Answer
    reason: str
    patch: bytes | None = None  # the node's output, where it happened
    acknowledged: bool = False  # that running it again could repeat it
    discrepancies: bytes | None = None  # how the output differs from what was approved, as the admin confirmed


def hold(state: ThreadState, branch: BranchRecord, reason: str, *, by: Actor) -> None:
    node, step = gates.as_guarded(state, branch), state.current_step(branch)
    branch.state.visit.in_doubt = True
    step.settled_as = ""
    close_step(state, step, StepStatus.UNKNOWN, reason, by=by)
    event = state.changeset.append(
        Kind.EFFECT_UNKNOWN,
        by,
        {
            "step": step.number,
            "node": node.name,
            "place": branch.place,
            "key": patches.visit_key(state.thread.id, branch.place),
            "approvals": [result.opened for result in gates.held(branch.state, node, branch.place).values()],
        },
    )
    branch.state.visit.held = event.seq
    if node.limits.has_probe:
        _send_probe(state, branch)
    else:
        state.set_phase(branch, Phase.RECONCILE)


def ask_probe(state: ThreadState, held: int, *, by: Actor) -> EventRecord | None:
    branch = held_branch(state, held)
    if not state.node(branch).limits.has_probe:
        raise Refused(f"{branch.node} has no probe.")
    if branch.phase != Phase.RECONCILE:
        return None
    _send_probe(state, branch)
    return state.changeset.append(Kind.EFFECT_PROBE_ASKED, by, {"held": held})


def record_probe(state: ThreadState, branch: BranchRecord, result: Result) -> None:
    found = "found" if isinstance(result, Done) else "error" if isinstance(result, Failed) else "nothing"
    held = branch.state.visit.held
    state.changeset.append(Kind.EFFECT_PROBED, WORKER, {"held": held, "found": found, **_error_data(state, result)})
    if not isinstance(result, Done):
        # The outcome is still unknown, because a stalled worker may act later.
        state.set_phase(branch, Phase.RECONCILE)
        return
    state.current_step(branch).output_ref = state.changeset.put_blob(result.patch) if result.patch else None
    state.changeset.append(Kind.EFFECT_SETTLED, WORKER, {"held": held, "answer": Answer.PROBE})
    _close(state, branch, Answer.PROBE, StepStatus.COMPLETED, Code.PROBE_FOUND(), by=WORKER)
    result.report_facts(state.thread)
    leave(state, branch, result.exit, by=WORKER)


def record_late(state: ThreadState, job: Job, result: Result) -> None:
    if job.task != JobKind.ATTEMPT or job.step is None:
        return
    step = state.step(job.step)
    if not step.taken_away or state.thread.erased_at:
        return  # the result is already committed, and the worker missed the reply
    data = {
        "step": step.number,
        "node": step.node,
        "place": step.place,
        "succeeded": not isinstance(result, Failed),
        "output_ref": state.changeset.put_blob(result.patch) if isinstance(result, Done) and result.patch else None,
        **_error_data(state, result),
    }
    state.changeset.append(Kind.STEP_LATE, WORKER, data)
    if isinstance(result, Done) and step.settled_as in (Answer.RUN_AGAIN, Answer.GIVE_UP):
        state.changeset.append(
            Kind.EFFECT_ALARM, WORKER, {"step": step.number, "node": step.node, "after": step.settled_as}
        )
    branch = state.branch(job.path)
    # A running branch is left alone: writing it could undo its heartbeat.
    if branch and branch.phase != Phase.RUNNING and step.number in branch.state.visit.orphaned_steps:
        branch.state.visit.orphaned_steps.remove(step.number)
        branch.state.visit.succeeded_late |= isinstance(result, Done)
        state.save_branch(branch)


def settle(state: ThreadState, held: int, settlement: Settlement) -> EventRecord:
    branch, answer, by = held_branch(state, held), settlement.answer, settlement.by
    step, visit, changeset = state.current_step(branch), branch.state.visit, state.changeset
    if answer not in (Answer.HAPPENED, Answer.RUN_AGAIN, Answer.GIVE_UP):
        raise Refused("Say that it happened, that it may run again, or give up.")
    reason = checked_comment(settlement.reason, needed_for="Settling an effect")
    if answer == Answer.RUN_AGAIN and not settlement.acknowledged:
        _refuse_repeat(visit, step)

    if answer == Answer.HAPPENED and settlement.patch:
        step.output_ref = changeset.put_blob(settlement.patch)
    claims: dict[str, object] = {
        "held": held,
        "answer": answer,
        "reason_ref": changeset.put_blob(reason),
        "output_ref": step.output_ref,
    }
    if settlement.discrepancies:
        claims |= {"differs": True, "discrepancies_ref": changeset.put_blob(settlement.discrepancies)}
    if answer == Answer.GIVE_UP and step.node in state.graph.agent_effects:
        claims["tool"] = state.graph.agent_effects[step.node]  # a verifier then requires approval of its later calls
    statement = changeset.statement(
        "reconciliation",
        by,
        role="admin",
        authenticated=settlement.authenticated,
        step=step.number,
        acknowledged=settlement.acknowledged,
        **claims,
    )
    event = changeset.append(Kind.EFFECT_SETTLED, by, {**claims, "envelope": sign(statement, state.keys())})
    branch.priority = Priority.URGENT
    branch.state.counters.person_decided()

    if answer == Answer.HAPPENED:
        _close(state, branch, answer, StepStatus.COMPLETED, Code.HAPPENED(), by=by)
        queue(state, branch, JobKind.ROUTE)
    elif answer == Answer.RUN_AGAIN:
        _run_again(state, branch, by=by)
    else:
        _close(state, branch, answer, StepStatus.FAILED, Code.GIVEN_UP(), by=by)
        fall_back(state, branch, Cause.GAVE_UP, Explanation(Code.GAVE_UP(str(by), step.node), reason), by=by)
    return event


def _refuse_repeat(visit: Visit, step: StepRecord) -> None:
    if visit.succeeded_late:
        raise Refused("Its worker has since reported success. Acknowledge that running it again repeats it.")
    if visit.orphaned_steps:
        raise Refused("Its first worker may still be alive and act. Acknowledge that before it runs again.")
    if code_of(step.reason) == Code.HELD_FORK:
        raise Refused("Another thread has run this effect, or may have. Acknowledge that running it repeats it.")


def _run_again(state: ThreadState, branch: BranchRecord, *, by: Actor) -> None:
    visit, held_for = branch.state.visit, state.current_step(branch).reason
    if code_of(held_for) in (Code.HELD_FORK, Code.HELD_UNDO):
        visit.cleared_of += (held_for,)
    _close(state, branch, Answer.RUN_AGAIN, StepStatus.FAILED, Code.DID_NOT_HAPPEN(), by=by)
    visit.renew_attempts()
    visit.first_tried, visit.cleared = None, True
    queue(state, branch, JobKind.ATTEMPT)


def held_branch(state: ThreadState, held: int) -> BranchRecord:
    """The branch that waits under the `effect.unknown` event with this seq."""
    for branch in state.all_branches():
        if branch.state.visit.held == held:
            return branch
    raise Refused("This effect has already been settled.")


def _error_data(state: ThreadState, result: Result) -> dict[str, str | None]:
    if not isinstance(result, Failed):
        return {"error_ref": None}
    return {"because": result.reason, "error_ref": state.changeset.put_blob(result.message) if result.message else None}


def _send_probe(state: ThreadState, branch: BranchRecord) -> None:
    branch.task = JobKind.PROBE
    state.set_phase(branch, Phase.READY, state.now)


def _close(
    state: ThreadState, branch: BranchRecord, answer: Answer, status: StepStatus, reason: str, *, by: Actor
) -> None:
    step, visit = state.current_step(branch), branch.state.visit
    step.settled_as = answer
    close_step(state, step, status, reason, by=by)
    # An attempt whose worker never reported may still report a success that contradicts this answer.
    for earlier in (state.step(number) for number in visit.orphaned_steps if number != step.number):
        earlier.settled_as = answer
        restate_step(state, earlier, by=by)
    visit.in_doubt, visit.held, visit.succeeded_late = False, None, False
