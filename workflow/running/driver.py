"""Claim, run, commit, and again."""

from collections.abc import Callable
from functools import partial

from workflow.rules.claiming import claim, owner
from workflow.rules.finishing import finish
from workflow.rules.jobs import Job, Result, Worker
from workflow.rules.run import Run
from workflow.running import faults
from workflow.running.performer import Performer


def worker_for(performer: Performer, name: str) -> Worker:
    return Worker(name, {node.name: node.source_digest for node in performer.flow.nodes.values()})


def drive(performer: Performer, worker: Worker, job: Job | None, *, may_go_on: Callable[[], bool]) -> None:
    """Perform a claimed job and those after it, until the thread waits or ends, or `may_go_on` says no."""
    while job:
        faults.reach(faults.Point.BEFORE_CODE, job)
        result = performer.perform(job)
        faults.reach(faults.Point.AFTER_CODE, job)
        in_time, job = performer.store.change(partial(_commit, job, result, worker if may_go_on() else None))
        if not in_time:
            performer.forget()


def _commit(job: Job, result: Result, going_on: Worker | None, run: Run) -> tuple[bool, Job | None]:
    in_time = owner(run, job) is not None
    finish(run, job, result)
    return in_time, claim(run, going_on, prefer=job.path) if going_on else None
