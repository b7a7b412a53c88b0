"""The release example, with a worker that is killed once its first tests have run."""

import os
import signal

from vidima.examples.release import flow  # noqa: F401
from workflow.runtime import failpoints


def kill_in_first_test(point, job):
    if point == failpoints.Point.AFTER_CALL:
        visit = job.state.visit
        if (job.node.name, visit.number, visit.attempts) == ("test", 1, 1):
            os.kill(os.getpid(), signal.SIGKILL)


failpoints.hook = kill_in_first_test
