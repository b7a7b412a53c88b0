"""Effects whose outcome is unknown: holding them, probing them, late word of them, and an admin's answer."""

from dataclasses import dataclass

from workflow.errors import Refused
from workflow.rules import approvals, places, repeats
from workflow.rules.actors import WORKER, Actor
from workflow.rules.jobs import Done, Failed, Job, Result
from workflow.rules.movement import fall_back, leave, queue
from workflow.rules.records import BranchRecord, EventRecord
from workflow.rules.remarks import checked_remark
from workflow.rules.run import Run
from workflow.rules.steps import close_step, restate_step
from workflow.rules.words import Answer, Cause, Kind, Phase, StepStatus, Task
from workflow.signing.envelopes import sign


@dataclass(frozen=True, kw_only=True)
class Settlement:
    by: Actor
    authenticated: str
    answer: Answer
    reason: str
    patch: bytes | None = None  # the node's output, where it happened
    acknowledged: bool = False  # that the first worker may yet act
    discrepancies: bytes | None = None  # how the output differs from what was approved, as the admin confirmed


def hold(run: Run, branch: BranchRecord, reason: str, *, by: Actor) -> None:
    node, step = repeats.as_guarded(run, branch), run.current_step(branch)
    branch.memory.visit.in_doubt = True
    step.settled_as = ""
    close_step(run, step, StepStatus.UNKNOWN, reason, by=by)
    event = run.journal.append(
        Kind.EFFECT_UNKNOWN,
        by,
        {
            "step": step.number,
            "node": node.name,
            "place": branch.place,
            "key": places.visit_key(run.thread.id, branch.place),
            "approvals": [verdict.opened for verdict in approvals.held(branch.memory, node, branch.place).values()],
        },
    )
    branch.memory.visit.held = event.seq
    if node.limits.has_probe:
        _send_probe(run, branch)
    else:
        run.set_phase(branch, Phase.RECONCILE)


def ask_probe(run: Run, held: int, *, by: Actor) -> None:
    branch = held_branch(run, held)
    if not run.node(branch).limits.has_probe:
        raise Refused(f"{branch.node} has no probe.")
    if branch.phase == Phase.RECONCILE:
        run.journal.append(Kind.EFFECT_PROBE_ASKED, by, {"held": held})
        _send_probe(run, branch)


def record_probe(run: Run, branch: BranchRecord, result: Result) -> None:
    found = "found" if isinstance(result, Done) else "error" if isinstance(result, Failed) else "nothing"
    error_ref = run.journal.keep(str(result)) if isinstance(result, Failed) else None
    held = branch.memory.visit.held
    run.journal.append(Kind.EFFECT_PROBED, WORKER, {"held": held, "found": found, "error_ref": error_ref})
    if not isinstance(result, Done):
        # Finding nothing proves nothing: a stalled worker may yet act.
        run.set_phase(branch, Phase.RECONCILE)
        return
    run.current_step(branch).output_ref = run.journal.keep(result.patch) if result.patch else None
    run.journal.append(Kind.EFFECT_SETTLED, WORKER, {"held": held, "answer": Answer.PROBE})
    _close(run, branch, Answer.PROBE, StepStatus.COMPLETED, "its probe found the effect", by=WORKER)
    run.thread.facts |= result.facts
    leave(run, branch, result.exit, by=WORKER)


def record_late(run: Run, job: Job, result: Result) -> None:
    if job.task != Task.ATTEMPT or job.step is None:
        return
    step = run.step(job.step)
    if not step.taken_away or run.thread.erased_at:
        return  # this very result is committed already, though its worker never heard so
    data = {
        "step": step.number,
        "node": step.node,
        "place": step.place,
        "succeeded": not isinstance(result, Failed),
        "output_ref": run.journal.keep(result.patch) if isinstance(result, Done) and result.patch else None,
        "error_ref": run.journal.keep(str(result)) if isinstance(result, Failed) else None,
    }
    run.journal.append(Kind.STEP_LATE, WORKER, data)
    if isinstance(result, Done) and step.settled_as in (Answer.RUN_AGAIN, Answer.GIVE_UP):
        run.journal.append(
            Kind.EFFECT_ALARM, WORKER, {"step": step.number, "node": step.node, "after": step.settled_as}
        )
    branch = run.branches.get(job.path)
    # A running branch is left alone: writing it could undo its heartbeat.
    if branch and branch.phase != Phase.RUNNING and step.number in branch.memory.visit.silent:
        branch.memory.visit.silent.remove(step.number)
        branch.memory.visit.succeeded_late |= isinstance(result, Done)
        run.save_branch(branch)


def settle(run: Run, held: int, settlement: Settlement) -> EventRecord:
    branch, answer, by = held_branch(run, held), settlement.answer, settlement.by
    step, visit, journal = run.current_step(branch), branch.memory.visit, run.journal
    if answer not in (Answer.HAPPENED, Answer.RUN_AGAIN, Answer.GIVE_UP):
        raise Refused("Say that it happened, that it may run again, or give up.")
    reason = checked_remark(settlement.reason, needed_for="Settling an effect")
    if answer == Answer.RUN_AGAIN and not settlement.acknowledged:
        if visit.succeeded_late:
            raise Refused("Its worker has since reported success. Acknowledge that running it again repeats it.")
        if visit.silent:
            raise Refused("Its first worker may still be alive and act. Acknowledge that before it runs again.")

    if answer == Answer.HAPPENED and settlement.patch:
        step.output_ref = journal.keep(settlement.patch)
    claims: dict[str, object] = {
        "held": held,
        "answer": answer,
        "reason_ref": journal.keep(reason),
        "output_ref": step.output_ref,
    }
    if settlement.discrepancies:
        claims |= {"differs": True, "discrepancies_ref": journal.keep(settlement.discrepancies)}
    if answer == Answer.GIVE_UP and step.node in run.graph.agent_effects:
        claims["tool"] = run.graph.agent_effects[step.node]  # a verifier then holds its later calls to a person
    statement = journal.statement(
        "reconciliation",
        by,
        role="admin",
        authenticated=settlement.authenticated,
        step=step.number,
        acknowledged=settlement.acknowledged,
        **claims,
    )
    event = journal.append(Kind.EFFECT_SETTLED, by, {**claims, "envelope": sign(statement, run.keys())})
    branch.bulk = False
    branch.memory.counters.person_decided()

    if answer == Answer.HAPPENED:
        _close(run, branch, answer, StepStatus.COMPLETED, "an admin found that it happened", by=by)
        queue(run, branch, Task.ROUTE)
    elif answer == Answer.RUN_AGAIN:
        _close(run, branch, answer, StepStatus.FAILED, "an admin found that it did not happen", by=by)
        visit.forgiven, visit.first_tried, visit.cleared = visit.attempts, None, True
        queue(run, branch, Task.ATTEMPT)
    else:
        _close(run, branch, answer, StepStatus.FAILED, "an admin gave it up", by=by)
        fall_back(run, branch, Cause.GAVE_UP, f"{by} gave up on {step.node}: {reason}", by=by)
    return event


def held_branch(run: Run, held: int) -> BranchRecord:
    """The branch that waits under the `effect.unknown` event with this seq."""
    for branch in run.branches.values():
        if branch.memory.visit.held == held:
            return branch
    raise Refused("This effect has already been settled.")


def _send_probe(run: Run, branch: BranchRecord) -> None:
    branch.task = Task.PROBE
    run.set_phase(branch, Phase.READY, run.now)


def _close(run: Run, branch: BranchRecord, answer: Answer, status: StepStatus, reason: str, *, by: Actor) -> None:
    step, visit = run.current_step(branch), branch.memory.visit
    step.settled_as = answer
    close_step(run, step, status, reason, by=by)
    # Any attempt that went silent may yet report a success that contradicts this answer.
    for earlier in (run.step(number) for number in visit.silent if number != step.number):
        earlier.settled_as = answer
        restate_step(run, earlier, by=by)
    visit.in_doubt, visit.held, visit.succeeded_late = False, None, False
