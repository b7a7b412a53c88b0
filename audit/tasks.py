"""The sweeper's periodic tasks for the audit app."""

import logging
from collections.abc import Callable
from functools import wraps

from audit.index.update import update_index
from audit.integrity.database import run_requested_verification
from audit.log.sealer import publish, seal
from audit.retention import enforce_on_schedule
from audit.scrub import scrub
from audit.search.index import index_sealed_threads
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.sweeper import add_periodic_task

logger = logging.getLogger("vidima.audit")


def install() -> None:
    add_periodic_task(_log_refusals(seal), every_seconds=config().seal_seconds)
    if config().checkpoints:
        add_periodic_task(_log_refusals(publish), every_seconds=config().checkpoint_seconds)
    add_periodic_task(run_requested_verification, every_seconds=2)
    add_periodic_task(_log_refusals(enforce_on_schedule), every_seconds=config().retention_seconds)
    add_periodic_task(scrub, every_seconds=60)
    add_periodic_task(update_index, every_seconds=5)
    add_periodic_task(_log_refusals(index_sealed_threads), every_seconds=5)


def _log_refusals(work: Callable[[], None]) -> Callable[[], None]:
    """Log these errors with their messages, which hold no content. The sweeper would omit the message."""

    @wraps(work)
    def task() -> None:
        try:
            work()
        except (Refused, Unverified) as error:
            logger.error("%s failed, and will run again: %s", work.__name__, error)

    return task
