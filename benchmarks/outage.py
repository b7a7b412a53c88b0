"""Threads meet a provider that answers HTTP 503 for a while, under `vidima up` with its default settings.

    python -m benchmarks.outage [THREADS [SECONDS]]

With `DATABASE_URL` it uses a database of its own on that PostgreSQL, and Redis. The outage begins with the first call.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.installation import CHECKOUT, Installation
from tests.servers import Redis, postgres_database, wait_until
from tests.workflow.calls.server import ModelServer, Refuse

RUNNING = "SELECT 1 FROM vidima_workflow_thread WHERE status = 'running' LIMIT 1"


def measure(stack, threads, seconds):
    folder, server = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(ModelServer())
    site, refused = Installation(folder), []

    def reply(_):
        if refused and time.monotonic() >= refused[0] + seconds:
            return "Hello."
        refused.append(time.monotonic())
        return Refuse(503)

    server.will(reply)
    del site.environment["VIDIMA_LEASE_SECONDS"], site.environment["VIDIMA_BACKOFF_SECONDS"]
    site.environment |= server.environment
    site.use_flows(CHECKOUT / "tests/workflow/calls/one_call.py")
    if url := os.environ.get("DATABASE_URL"):
        site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(url))
        site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
    stack.callback(site.close)
    site.spawn("up", "--port", 0).wait_for_output(r"http://localhost:\d+")
    site.run_python(f"import vidima\nfor _ in range({threads}): vidima.start('one-call', {{}})")
    wait_until(lambda: not site.query(RUNNING), "the threads to end", seconds=seconds + 600, every=0.25)

    late = time.monotonic() - refused[0] - seconds
    statuses = dict(site.query("SELECT status, count(*) FROM vidima_workflow_thread GROUP BY status"))
    [(steps,)] = site.query("SELECT sum(step_count) FROM vidima_workflow_thread")
    print(f"{threads} threads, {seconds} s of HTTP 503: {statuses}, in {steps} steps")
    print(f"{len(refused)} calls reached the provider in that time; the last thread ended {late:.0f} s after it")


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    with ExitStack() as stack:
        measure(stack, *given, *(40, 45)[len(given) :])
