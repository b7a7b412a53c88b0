"""The time from an approval to the first line of its effect, on an idle worker and behind a backlog of slow calls.

python -m benchmarks.approval [--backlog 2000] [--approvals 10] [--postgres URL]

One worker and one sweeper run on default options. Without --postgres they use SQLite and the embedded broker. With it,
they use a new database on that server, and a Redis of their own.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.installation import Installation
from tests.servers import Redis, postgres_database

START = "import vidima\nfor number in range({count}): vidima.start({flow!r}, {{'name': str(number)}})"
APPROVE = """
import time
from pathlib import Path
from django.contrib.auth.models import Group, User
from review.actions import decide
from review.models import ReviewRequest

rita = User.objects.get_or_create(username="rita")[0]
rita.groups.add(Group.objects.get_or_create(name="reviewer")[0])
for request in ReviewRequest.objects.waiting()[:{count}]:
    paid = Path("paid.txt")
    paid.write_text("")
    time.sleep(1)
    began = time.time()
    decide(request, by=rita, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password")
    while not paid.read_text().endswith("\\n"):
        time.sleep(0.05)
    print(float(paid.read_text()) - began)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=2_000)
    parser.add_argument("--approvals", type=int, default=10)
    parser.add_argument("--postgres")
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        site = Installation(folder)
        del site.environment["VIDIMA_LEASE_SECONDS"]
        if options.postgres:
            site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(options.postgres))
            site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
        stack.callback(site.close)
        site.use_flows(Path(__file__).with_name("approval_flows.py"))
        site.run("migrate")
        site.spawn("worker")
        site.spawn("sweeper")
        site.run_python(START.format(flow="payment", count=2 * options.approvals))
        site.wait_until_settled()

        idle = _approve(site, options.approvals)
        site.run_python(START.format(flow="slow", count=options.backlog))
        busy = _approve(site, options.approvals)
        phases = dict(site.query("SELECT phase, COUNT(*) FROM vidima_workflow_branch GROUP BY phase"))
    for name, seconds in (("idle", idle), ("backlog", busy)):
        print(f"{name:8} median {median(seconds):.2f} s, longest {max(seconds):.2f} s")
    print(f"The median behind the backlog is {median(busy) / median(idle):.1f} times the idle one.")
    print(f"At the end, {phases.get('running', 0):,} steps were running and {phases.get('ready', 0):,} were waiting.")


def _approve(site: Installation, count: int) -> list[float]:
    return [float(line) for line in site.run_python(APPROVE.format(count=count)).split()]


if __name__ == "__main__":
    main()
