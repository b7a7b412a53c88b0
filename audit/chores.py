"""What the sweeper does for the log, for verification and for retention."""

import logging
from collections.abc import Callable
from functools import wraps

from audit.integrity.runs import verify_if_asked
from audit.log.publishing import publish
from audit.log.sealing import seal
from audit.retention.enforcing import enforce_on_schedule
from audit.retention.scrubbing import scrub
from workflow.config import config
from workflow.engine.chores import add_chore
from workflow.errors import Refused, Unverified

logger = logging.getLogger("vidima.audit")


def install() -> None:
    add_chore(_saying_why(seal), every_seconds=config().seal_seconds)
    if config().checkpoints:
        add_chore(_saying_why(publish), every_seconds=config().checkpoint_seconds)
    add_chore(verify_if_asked, every_seconds=2)
    add_chore(_saying_why(enforce_on_schedule), every_seconds=config().retention_seconds)
    add_chore(scrub, every_seconds=60)


def _saying_why(work: Callable[[], None]) -> Callable[[], None]:
    """The sweeper logs no error's message, which could hold content. These hold none, and say what to mend."""

    @wraps(work)
    def chore() -> None:
        try:
            work()
        except (Refused, Unverified) as error:
            logger.error("%s failed, and will run again: %s", work.__name__, error)

    return chore
