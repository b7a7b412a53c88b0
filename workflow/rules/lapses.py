"""What happens because time has passed."""

from workflow.rules import gates, waits
from workflow.rules.finishing import take_away
from workflow.rules.run import Run
from workflow.rules.words import Phase


def lapse(run: Run, *, leases: bool = True) -> None:
    handlers = {Phase.REVIEW: gates.expire, Phase.WAITING: waits.reach_deadline}
    if leases:
        handlers[Phase.RUNNING] = take_away
    for phase, handle in handlers.items():
        for branch in run.in_phase(phase):
            if run.is_due(branch):
                handle(run, branch)
