"""A parent and a child whose effects go to a file. The worker is killed once, between their undos."""

import os
import signal
from pathlib import Path

from vidima import END, START, Flow, Input, Patch, State
from workflow.runtime import failpoints


class Journey(State):
    journal: Input[str]


def effect(flow, name, **options):
    def write(state, ctx):
        with Path(state.journal).open("a") as journal:
            print(name, file=journal)
        return Patch()

    return flow.non_idempotent(name=name, **options)(write)


stay = Flow("stay", Journey)
stay.chain(START, effect(stay, "book", undo=effect(stay, "unbook")), END)
flow = Flow("journey", Journey)
confirm = flow.gate("confirm", subject=Journey.journal)
hotel = flow.call("hotel", stay, inputs=lambda state: {"journal": state.journal})
flow.chain(START, effect(flow, "pay", undo=effect(flow, "refund")), hotel, confirm)
flow.outcomes(confirm, approved=END, rejected=END)
del stay  # a called flow is loaded with its caller


def kill_before_the_parent_hears(point, state):
    if point == failpoints.Point.AFTER_COMMIT and (state.thread.flow, state.thread.status) == ("stay", "cancelled"):
        Path(os.environ["VIDIMA_HOME"], "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)


failpoints.hook = kill_before_the_parent_hears
