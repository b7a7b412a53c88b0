"""Opening and closing step records."""

import dataclasses
from datetime import datetime
from typing import Any

from workflow.config import config
from workflow.definition.graph import NodeKind, NodeSpec
from workflow.rules.actors import Actor
from workflow.rules.jobs import Worker
from workflow.rules.records import BranchRecord, CallRecord, StepRecord
from workflow.rules.run import Run
from workflow.rules.words import Answer, Kind, StepStatus
from workflow.signing.canonical import timestamp

# Zero is a blank count, but it is a real index and a known cost.
_REAL_ZEROS = {StepRecord: {"item"}, CallRecord: {"reserved_nanos", "cost_nanos"}}
_NAMES = {cls: [each.name for each in dataclasses.fields(cls) if each.name != "thread_id"] for cls in _REAL_ZEROS}


def audited(record: StepRecord | CallRecord) -> dict[str, Any]:
    """A row as its event states it. Whatever is at its blank value is left out."""
    real_zeros = _REAL_ZEROS[type(record)]
    return {
        name: timestamp(value) if isinstance(value, datetime) else value
        for name in _NAMES[type(record)]
        if (value := getattr(record, name)) or (name in real_zeros and value == 0)
    }


def open_step(run: Run, branch: BranchRecord, worker: Worker) -> StepRecord:
    node, visit = run.node(branch), branch.memory.visit
    trigger = _trigger(run, branch)
    visit.attempts += 1
    visit.first_tried = visit.first_tried or run.now
    run.thread.step_count += 1
    step = StepRecord(
        thread_id=run.thread.id,
        number=run.thread.step_count,
        node=node.name,
        kind=node.kind,
        place=branch.place,
        visit=visit.number,
        item=next(reversed(branch.memory.items.values()), None),
        attempt=visit.attempts,
        status=StepStatus.RUNNING,
        reason="",
        trigger=trigger,
        policy=_policy(node),
        source_digest=worker.sources.get(node.name, ""),
        worker=worker.name,
        started_at=run.now,
    )
    branch.step = step.number
    run.save_step(step)
    return step


def close_step(run: Run, step: StepRecord, status: StepStatus, reason: str, *, by: Actor) -> None:
    step.status, step.reason, step.finished_at = status, reason, step.finished_at or run.now
    restate_step(run, step, by=by)


def restate_step(run: Run, step: StepRecord, *, by: Actor) -> None:
    """A finished step always equals its newest `step.finished` event."""
    run.save_step(step)
    run.journal.append(Kind.STEP_FINISHED, by, audited(step))


def _trigger(run: Run, branch: BranchRecord) -> str:
    if branch.step is None:
        return ""
    previous, visit = run.step(branch.step), branch.memory.visit
    if previous.settled_as == Answer.RUN_AGAIN:
        return "an admin said to run it again"
    if visit.forgiven == visit.attempts:
        return "the thread was retried"
    return f"attempt {previous.attempt} {previous.reason}"


def _policy(node: NodeSpec) -> str:
    limits, settings = node.limits, config()
    timeout = f"timeout {limits.timeout_seconds:g} s"
    if node.kind == NodeKind.NON_IDEMPOTENT:
        return f"never repeated, {timeout}"
    backoff = f"back-off {settings.backoff_seconds:g} to {settings.max_backoff_seconds:g} s"
    ttl = f", key kept {limits.key_ttl_seconds:g} s" if node.kind == NodeKind.IDEMPOTENT else ""
    return f"attempts {limits.attempts}, {backoff}, {timeout}{ttl}"
