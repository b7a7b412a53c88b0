"""Threads through faults, checked against an outside ledger. Exits 1 if any check fails.

\b
python -m benchmarks.soak              a PostgreSQL and a Redis of its own
python -m benchmarks.soak --embedded   SQLite and the file broker

SIGUSR1 shortens a run: it finishes the threads that have started, and reports on that size.
"""

import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import click
import django
import psycopg

from benchmarks.soak.checks import check
from benchmarks.soak.plan import LEAD, Plan
from benchmarks.soak.report import Report, fixed_part, ledger_figures
from tests.forkserver import ForkServer
from tests.installation import Installation
from tests.servers import Postgres, Redis, free_port, wait_until

CORES = 2
LEASE_SECONDS = 4
TICK_SECONDS = 0.25
STUCK_SECONDS = 180  # in which no order has ended
MAX_OPEN_ORDERS = 150
MAX_BACKLOG = 16  # of steps and people's actions; more would just slow each of them down on a busy machine
MAX_SPARE_ORDERS = 500
MAX_ERRORS = 50
SETTINGS = {
    "DJANGO_SETTINGS_MODULE": "vidima.settings",
    "VIDIMA_FLOWS": "benchmarks.soak.flows",
    "VIDIMA_LEASE_SECONDS": str(LEASE_SECONDS),
    "VIDIMA_MAX_BACKOFF_SECONDS": "2",
    "VIDIMA_ISOLATED_PROCESSES": "3",  # two workers then need no more connections than PostgreSQL allows by default
    "VIDIMA_API_CALLS_PER_MINUTE": "100000",
}


@click.command(help=__doc__)
@click.option("--embedded", is_flag=True)
@click.option("--threads", type=click.IntRange(1), default=10_000, show_default=True)
@click.option("--faults", type=click.IntRange(0), default=1000, show_default=True)
@click.option("--seed", default=1, show_default=True, help="Fixes the inputs, the decisions and the faults.")
@click.option("--keep", is_flag=True, help="Keep the logs and the ledger, as after a failure.")
def main(embedded, threads, faults, seed, keep):
    folder = Path(tempfile.mkdtemp(prefix="vidima-soak-"))
    click.echo(f"The logs and the ledger are in {folder}, which is kept if a check fails.", err=True)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))
    with ExitStack() as stack:
        report = soak(stack, folder, Plan(seed, threads, faults, embedded=embedded), embedded)
        click.echo(report)
    if not report.has_passed:
        sys.exit("A check failed.")
    if not keep:
        shutil.rmtree(folder)


def soak(stack, folder, plan, embedded):
    began, provider_port = time.monotonic(), free_port()
    site, popen, database = install(stack, folder, provider_port, embedded)

    from benchmarks.soak.flows import LEDGER  # these need Django
    from benchmarks.soak.office import Office, leftovers
    from benchmarks.soak.saboteur import Saboteur

    LEDGER.path.touch()
    with Saboteur(site, popen, database=database, provider_port=provider_port) as saboteur, Office(saboteur) as office:
        work(plan, office, saboteur)
        saboteur.wait_for_repairs()
        office.look()  # which drops a connection that the last fault has broken
        with suppress(AssertionError):  # a check lists them
            wait_until(lambda: not leftovers(), "the last permits to expire", every=TICK_SECONDS)
        saboteur.restart_what_ended()

    entries, missed = LEDGER.entries(), saboteur.due_kills()
    faults = [fault for fault in saboteur.done if fault.number not in missed]
    verification = site.spawn("verify")
    checks = {
        **check(entries, office.orders, lease=LEASE_SECONDS),
        **office.checks(),
        "processes that ended by themselves": saboteur.exits,
        "faults that were not done": sorted(set(plan.faults) - set(faults)),
        "problems that `vidima verify` found": [verification.stderr] if verification.popen.wait() else [],
    }
    timed = {
        "spare threads, started to meet the last faults": max(len(office.orders) - len(plan.orders), 0),
        **office.figures(),
        **ledger_figures(entries, LEASE_SECONDS),
        "seconds": round(time.monotonic() - began),
    }
    return Report({"seed": plan.seed, **fixed_part(plan.orders, faults, office.endings, entries)}, timed, checks)


def install(stack, folder, provider_port, embedded):
    # A worker has a shared process for each core. With more of them, too few threads would meet in one commit.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    environment = Installation(folder).environment | SETTINGS
    environment["SOAK_PROVIDER_URL"] = f"http://127.0.0.1:{provider_port}/v1"
    database = redis = None
    if not embedded:
        database, redis = stack.enter_context(Postgres()), stack.enter_context(Redis(folder))
        environment |= {"DATABASE_URL": database.url, "CELERY_BROKER_URL": redis.url}
        with psycopg.connect(database.url, autocommit=True) as server:
            server.execute("ALTER SYSTEM SET fsync = off")  # the server crashes, and the machine does not
            server.execute("SELECT pg_reload_conf()")
    forks = stack.enter_context(closing(ForkServer(environment, preload=["benchmarks.soak.preload"])))
    site = Installation(folder, forks.popen)
    site.environment, site.redis = environment, redis
    # Nothing of a real installation may be reached.
    os.environ.clear()
    os.environ.update(environment)
    site.run("migrate")
    django.setup()
    return site, forks.popen, database


def work(plan, office, saboteur):
    """Keep some orders open, and do each fault when its number of them has ended. It gives up if none ends."""
    ended, ended_at = 0, time.monotonic()
    signal.signal(signal.SIGUSR1, lambda *_: plan.cut(len(office.orders) + MAX_BACKLOG))
    while time.monotonic() < ended_at + STUCK_SECONDS and len(office.errors) < MAX_ERRORS:
        saboteur.restart_what_ended()
        backlog = office.look()
        if len(office.endings) > ended:
            if len(office.endings) // 100 > ended // 100:
                click.echo(
                    f"{len(office.endings):,} threads have ended, after {len(saboteur.done):,} faults.", err=True
                )
            ended, ended_at = len(office.endings), time.monotonic()
        faults = plan.faults[len(saboteur.done) :]
        # Spare orders give the last faults something to hit.
        needs_spares = (faults or saboteur.due_kills()) and office.open_orders <= LEAD
        left = len(plan.orders) + MAX_SPARE_ORDERS * bool(needs_spares) - len(office.orders)
        for _ in range(max(min(left, MAX_OPEN_ORDERS - office.open_orders, MAX_BACKLOG - backlog), 0)):
            office.start(plan.order(len(office.orders)))
        if faults and faults[0].after <= ended:
            saboteur.inflict(faults[0])
        elif not office.open_orders:
            return
        time.sleep(TICK_SECONDS)


if __name__ == "__main__":
    main()
