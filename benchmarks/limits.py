"""Many threads behind a rate and a limit for each vendor, on two workers, of which one is killed halfway.

python -m benchmarks.limits [--threads 1000] [--rate 20] [--vendors 50] [--postgres URL]

Without --postgres it uses SQLite and the embedded broker. It fails if the service saw either limit exceeded.
"""

import argparse
import signal
import tempfile
import time
from bisect import bisect_left
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from tests.installation import Installation
from tests.servers import Redis, postgres_database

START = "import vidima\nfor number in range({threads}): vidima.start('limited', {{'vendor': number % {vendors}}})"
UNFINISHED = "SELECT COUNT(*) FROM vidima_workflow_thread WHERE status = 'running'"
WAITING = "SELECT COUNT(DISTINCT ticket) FROM vidima_workflow_permit WHERE status = 'waiting'"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1_000)
    parser.add_argument("--rate", type=int, default=20)
    parser.add_argument("--vendors", type=int, default=50)
    parser.add_argument("--postgres")
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        site = Installation(folder)
        del site.environment["VIDIMA_LEASE_SECONDS"]
        site.environment["ERP_RATE"] = str(options.rate)
        if options.postgres:
            site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(options.postgres))
            site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
        stack.callback(site.close)
        site.use_flows(Path(__file__).with_name("limits_flows.py"))
        site.run("migrate")
        site.run_python(START.format(**vars(options)))
        workers = [site.spawn("worker") for _ in range(2)]
        site.spawn("sweeper")
        most_waiting = 0
        while unfinished := site.query(UNFINISHED)[0][0]:
            most_waiting = max(most_waiting, site.query(WAITING)[0][0])
            if unfinished < options.threads / 2 and len(workers) == 2:
                workers.pop().signal_all(signal.SIGKILL)
            time.sleep(0.5)
        statuses = dict(site.query("SELECT status, COUNT(*) FROM vidima_workflow_thread GROUP BY status"))
        steps = dict(site.query("SELECT status, COUNT(*) FROM vidima_workflow_step GROUP BY status"))
        calls = sorted(tuple(map(float, line.split())) for line in (folder / "calls.txt").read_text().splitlines())

    starts = [began for began, _, _ in calls]
    busiest = max(bisect_left(starts, began + 1) - index for index, began in enumerate(starts))
    by_vendor = sorted(calls, key=lambda call: call[2])
    overlaps = sum(first[2] == second[2] and second[0] < first[1] for first, second in pairwise(by_vendor))
    reached = len(calls) / (starts[-1] - starts[0])
    print(f"Threads: {statuses}. Steps: {steps}. At most {most_waiting:,} waited at once.")
    print(
        f"The busiest second had {busiest} calls, of {options.rate} allowed. {overlaps} calls of a vendor overlapped."
    )
    print(f"The mean was {reached:.1f} calls a second, {reached / options.rate:.2f} of the rate.")
    raise SystemExit(busiest > options.rate or overlaps > 0)


if __name__ == "__main__":
    main()
