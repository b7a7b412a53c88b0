"""What the sweeper does for the log, for verification and for retention."""

import logging
from collections.abc import Callable
from functools import wraps

from audit.integrity.database import run_requested_verification
from audit.log.sealer import publish, seal
from audit.retention import enforce_on_schedule
from audit.scrub import scrub
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.sweeper import add_periodic_task

logger = logging.getLogger("vidima.audit")


def install() -> None:
    add_periodic_task(_saying_why(seal), every_seconds=config().seal_seconds)
    if config().checkpoints:
        add_periodic_task(_saying_why(publish), every_seconds=config().checkpoint_seconds)
    add_periodic_task(run_requested_verification, every_seconds=2)
    add_periodic_task(_saying_why(enforce_on_schedule), every_seconds=config().retention_seconds)
    add_periodic_task(scrub, every_seconds=60)


def _saying_why(work: Callable[[], None]) -> Callable[[], None]:
    """The sweeper logs no error's message, which could hold content. These hold none, and say what to mend."""

    @wraps(work)
    def task() -> None:
        try:
            work()
        except (Refused, Unverified) as error:
            logger.error("%s failed, and will run again: %s", work.__name__, error)

    return task
