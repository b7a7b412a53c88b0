import signal
import threading

import click

from vidima.cli.joining import once_database_answers


@click.command("sweeper")
@once_database_answers
def command() -> None:
    """Wake whatever is due: retries, deadlines, lost work."""
    from workflow.engine.sweeper import Sweeper
    from workflow.health import SWEEPER, start_pulse

    stop = threading.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        # From another thread, since the signal may interrupt this one while it holds the event's lock.
        signal.signal(signum, lambda *_: threading.Thread(target=stop.set).start())
    leave = start_pulse(SWEEPER)
    Sweeper().run(stop)
    leave()
