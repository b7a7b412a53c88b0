"""A worker, sweeper or web process may start before its database does."""

import logging
import signal
import sys
import time
from collections.abc import Callable

from django.db import OperationalError, connection

from workflow.disk import is_disk_full

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0

logger = logging.getLogger("vidima.processes")


def wait_for_database(start: Callable[[], object]) -> None:
    """Call `start` until the database lets it finish. SIGTERM ends the wait, and the process."""
    usual = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    pause, said = FIRST_PAUSE, None
    try:
        while True:
            try:
                start()
                return
            except OperationalError as error:
                if connection.vendor == "sqlite" and not (is_disk_full(error) or "locked" in str(error)):
                    raise  # there is no server to wait for
                # No thread has been read yet, so the message quotes no content.
                cause = "the disk is full" if is_disk_full(error) else " ".join(str(error).split())
            if cause != said:
                logger.warning("Waiting for the database: %s", cause)
            connection.close()
            time.sleep(pause)
            pause, said = min(pause * 2, LONGEST_PAUSE), cause
    finally:
        signal.signal(signal.SIGTERM, usual)
