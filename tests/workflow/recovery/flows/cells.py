"""A flow for each cell of the crash matrix, and the hook with which its worker kills itself."""

import os
import signal
from pathlib import Path

from tests.workflow.recovery import matrix
from vidima import END, START, Append, Flow, Input, Patch, State, tool
from workflow.machine.state import ThreadState
from workflow.runtime import failpoints
from workflow.runtime.failpoints import Point


class Cell(State):
    name: Input[str]
    log: Append[str]


@tool(version="1")
def outside(name: str, key: str) -> str:
    with Path(f"{name}.calls").open("a") as calls:
        calls.write(f"{key}\n")
    return "acted"


def find(cell, ctx):
    return Cell.log.add("acted") if Path(f"{cell.name}.calls").exists() else None


def flow_for(kind, moment):
    flow = Flow(f"{kind}.{moment}", Cell)
    if kind == "gate":
        gate = flow.gate("act", subject=Cell.name)
        flow.chain(START, gate)
        flow.outcomes(gate, approved=END, rejected=END)
        return flow

    options = {"probe": find} if kind == "probed" else {}

    @getattr(flow, "non_idempotent" if options else kind)(writes=[Cell.log], **options)
    def act(cell, ctx):
        return Cell.log.add("acted" if kind == "pure" else ctx.call(outside, cell.name, ctx.key))

    @flow.pure(writes=[Cell.log])
    def left(cell, ctx):
        return Cell.log.add("left")

    @flow.pure(writes=[Cell.log])
    def right(cell, ctx):
        return Cell.log.add("right")

    @flow.pure()
    def join(cell, ctx):
        return Patch()

    # The worker goes on down one branch itself, so it takes a fork to make a next message.
    flow.chain(START, act)
    flow.fork(act, to=[left, right], join=join)
    flow.chain(left, join)
    flow.chain(right, join, END)
    return flow


globals().update({f"{kind}_{moment}": flow_for(kind, moment) for kind, moment in matrix.MATRIX})

cells = {}  # by thread; a job does not name its flow, and the claim before it does


def moment_of(point, subject):
    if not isinstance(subject, ThreadState):
        moments = {Point.AFTER_CALL: matrix.AFTER_CALL, Point.AFTER_CODE: matrix.AFTER_CALL}
        return moments.get(point, matrix.AFTER_CLAIM) if subject.node.name == "act" else None
    step = subject.changeset.steps.get(1)
    if step and step.status != "running":
        return matrix.BEFORE_RESULT if point == Point.BEFORE_COMMIT else matrix.AFTER_RESULT
    return matrix.BEFORE_CLAIM if step and point == Point.BEFORE_COMMIT else None


def kill_once(point, subject):
    if isinstance(subject, ThreadState):
        cell = cells[subject.thread.id] = subject.thread.flow
    else:
        cell = cells[subject.thread_id]
    killed = Path(f"{cell}.killed")
    if moment_of(point, subject) == cell.partition(".")[2] and not killed.exists():
        killed.write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)


failpoints.hook = kill_once
