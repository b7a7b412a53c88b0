"""Progress bars, and waiting for threads to stop running."""

import time
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from workflow.machine.enums import Status
from workflow.models import Thread

WATCHED_AT_ONCE = 500  # threads run roughly in order, so only the first of those left are polled
WARN_AFTER_SECONDS = 15


def progress_bar() -> Progress:
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Redirected, standard output would end up in the bar's stream.
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4)


def wait_for(ids: Sequence[str]) -> Counter[str]:
    """Returns how many stopped at each status, which is followed by any outcome: `completed (rejected)`."""
    left = list(dict.fromkeys(ids))
    tally = Counter[str]()
    moved_at = time.monotonic()
    has_warned = False
    with progress_bar() as progress:
        bar = progress.add_task("Running ", total=len(left))
        while left:
            watched = Thread.objects.filter(id__in=left[:WATCHED_AT_ONCE]).values_list("id", "status", "outcome")
            stopped = {
                str(id): f"{status} ({outcome})" if outcome else status
                for id, status, outcome in watched
                if status != Status.RUNNING
            }
            if stopped:
                left[:WATCHED_AT_ONCE] = [id for id in left[:WATCHED_AT_ONCE] if id not in stopped]
                tally.update(stopped.values())
                progress.advance(bar, len(stopped))
                moved_at = time.monotonic()
            elif not has_warned and time.monotonic() - moved_at > WARN_AFTER_SECONDS:
                progress.console.print(_why_not_moving(Thread.objects.get(id=left[0])), markup=False)
                has_warned = True
            if left and len(stopped) < WATCHED_AT_ONCE:
                time.sleep(0.05 if len(left) == 1 else 0.25)
    return tally


def _why_not_moving(thread: Thread) -> str:
    if thread.step_count:
        return f"Still waiting. `vidima show {thread.id}` says for what."
    return "No worker has started this thread. Is `vidima up` running, with the same VIDIMA_HOME and flows?"
