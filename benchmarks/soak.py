"""Threads with effects, through faults, checked against the outside ledger. Exits 1 if any check fails.

python -m benchmarks.soak              a PostgreSQL and a Redis of its own
python -m benchmarks.soak --embedded   SQLite and the file broker
"""

import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import click
import django
from django.db import connection

from benchmarks.soak_faults import Saboteur
from tests.installation import Installation
from tests.servers import Postgres, Redis, wait_until
from vidima.examples.services.server import listen

STUCK_AFTER_SECONDS = 180


@click.command(help=__doc__)
@click.option("--embedded", is_flag=True)
@click.option("--threads", type=click.IntRange(1), help="Default: 1,000, or 200 if embedded.")
@click.option("--faults", type=click.IntRange(1), help="Default: 100, or 20 if embedded.")
@click.option("--seed", default=1, help="Of the order of faults. Where each lands depends on timing.")
def main(embedded, threads, faults, seed):
    threads, faults = threads or (200 if embedded else 1000), faults or (20 if embedded else 100)
    folder, began = Path(tempfile.mkdtemp(prefix="vidima-soak-")), time.monotonic()
    click.echo(f"Logs are in {folder}, which is kept if a check fails.", err=True)
    with set_up(folder, embedded) as (installation, database, ledger):
        from benchmarks.soak_office import Office  # it needs Django

        office, saboteur = Office(ledger), Saboteur(installation, database, random.Random(seed))
        plan = saboteur.plan(faults)

        def wait_for(condition, every):
            def holds():
                saboteur.restart_what_ended()
                return condition()

            wait_until(holds, condition.__name__, seconds=STUCK_AFTER_SECONDS, every=every)

        for number, fault in enumerate(plan, 1):
            office.start_up_to(threads * number // faults)
            office.approve()
            wait_for(office.is_at_work_or_done, every=0.05)
            time.sleep(saboteur.chance.uniform(0, 0.4))
            click.echo(f"{number} {fault.__name__}", err=True)
            fault()
            connection.close()

        def come_to_rest():
            with suppress(AssertionError):  # the checks count what is stuck
                wait_for(office.has_come_to_rest, every=0.5)

        saboteur.wait_until_all_are_awake()
        come_to_rest()
        done = Counter(fault.__name__.replace("_", " ") for fault in plan)
        planned = done["kill in shared commit"]
        done["kill in shared commit"] -= saboteur.call_off_kills()
        saboteur.replace_workers()
        figures, checks = office.figures(), office.checks()
        checks["no kill met a shared commit"] = int(planned and not done["kill in shared commit"])
        figures |= office.reconcile()
        come_to_rest()
        checks |= office.final_checks()
        verified = installation.run("verify", check=False)
        click.echo(verified.stderr, err=True, nl=False)
        checks["exit status of `vidima verify`"] = verified.returncode
        connection.close()

    for name, count in {"threads": threads, **done, **figures, **checks}.items():
        click.echo(f"{count:>7,}  {name}")
    click.echo(f"{time.monotonic() - began:>7.0f}  seconds")
    if any(checks.values()):
        sys.exit("A check failed.")
    shutil.rmtree(folder)


@contextmanager
def set_up(folder, embedded):
    installation, database = Installation(folder), None
    installation.use_flows(Path(__file__).with_name("soak_flow.py"))
    with ExitStack() as stack:
        if not embedded:
            database, installation.redis = stack.enter_context(Postgres()), stack.enter_context(Redis(folder))
            installation.environment |= {"DATABASE_URL": database.url, "CELERY_BROKER_URL": installation.redis.url}
        service = stack.enter_context(listen(installation.home))
        threading.Thread(target=service.serve_forever, daemon=True).start()
        stack.callback(service.shutdown)
        stack.callback(lambda: [process.kill() for process in installation.processes])
        installation.run("migrate")
        # Nothing of a real installation may be reached.
        os.environ.clear()
        os.environ.update(installation.environment, DJANGO_SETTINGS_MODULE="vidima.settings")
        django.setup()
        yield installation, database, service.ledger


if __name__ == "__main__":
    main()
