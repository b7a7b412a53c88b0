"""Each audit page with 100,000 threads against 1,000, on PostgreSQL. Exits 1 if one takes over five times as long.

DATABASE_URL=postgres://... python -m benchmarks.audit_pages

It makes two databases of its own on that server, as a superuser, and drops them unless told to keep them.
"""

import os
import statistics
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import click
import django
import psutil
from django.core.management import call_command
from django.db import connection

SMALL, LARGE = "vidima_audit_small", "vidima_audit_large"
MOST_TIMES_SLOWER = 5


@click.command(help=__doc__)
@click.option("--threads", default=100_000, help="In the larger site.")
@click.option("--rounds", default=5, help="Times that each page is opened; the median counts.")
@click.option("--keep", is_flag=True, help="Keep the databases, for the next run to use.")
@click.option("--exports/--no-exports", default=True)
def main(threads, rounds, keep, exports):
    home = Path(tempfile.gettempdir()) / "vidima-audit-benchmark"
    os.environ.update(VIDIMA_HOME=str(home), DJANGO_SETTINGS_MODULE="vidima.settings")
    home.mkdir(exist_ok=True)
    django.setup()
    if connection.vendor != "postgresql":
        raise click.UsageError("Set DATABASE_URL to a PostgreSQL server.")
    server = connection.settings_dict["NAME"]
    try:
        if not sql("SELECT 1 FROM pg_database WHERE datname = %s", LARGE).fetchone():
            build(server, threads)
        clients = {site: sign_in(site) for site in (SMALL, LARGE)}
        worst = time_pages(clients, rounds)
        if exports:
            weigh_exports(clients)
    finally:
        use(server)
        for site in () if keep else (SMALL, LARGE):
            sql(f"DROP DATABASE IF EXISTS {site}")
    sys.exit(worst > MOST_TIMES_SLOWER)


def use(database):
    connection.close()
    connection.settings_dict["NAME"] = database
    connection.ensure_connection()


def sql(statement, *values):
    cursor = connection.cursor()
    cursor.execute(statement, values or None)
    return cursor


def build(server, threads):
    from benchmarks import audit_pages_data as data
    from workflow.signing.keys import ensure_keys

    ensure_keys()
    sql(f"CREATE DATABASE {SMALL}")
    use(SMALL)
    sql("SET synchronous_commit = off")
    call_command("migrate", verbosity=0)
    data.run_originals()
    use(server)
    sql(f"CREATE DATABASE {LARGE} TEMPLATE {SMALL}")
    for site, size in ((SMALL, 1000), (LARGE, threads)):
        use(site)
        data.multiply(size)
        data.make_a_long_thread()
        sql("VACUUM ANALYZE")


def sign_in(site):
    from django.contrib.auth.models import User
    from django.test import Client

    from workflow.models import Call, Step, Thread

    use(site)
    counts = (f"{model.objects.count():,} {model.__name__.lower()}s" for model in (Thread, Step, Call))
    click.echo(f"{site}: {', '.join(counts)}")
    client = Client(headers={"Host": "localhost"})
    client.force_login(User.objects.get())
    return client


def pages():
    from audit.models import ThreadEntry
    from workflow.models import Event, Thread

    decided = Event.objects.filter(kind="gate.decided").order_by("at")[0].chain  # an original, with all its rows
    move = Event.objects.filter(chain=decided, kind="moved").order_by("-seq")[0].seq
    long, path = Thread.objects.get(flow="long").id, ThreadEntry.objects.get(id=decided).path
    day = date.today() - timedelta(days=100)
    filters = [
        *("flow=support&status=completed", f"since={day}&until={day}", "node=refund", f"path={path}", "model=large"),
        *("prompt=draft@3", "reviewer=ben", "fact=intent&value=refund", "had=lost", "min_cost=0.05", "model=none"),
        "node=refund&reviewer=cy&fact=intent&value=fees",
    ]
    of_thread = ("audit/threads/{}/", "audit/threads/{}/cost/", "threads/{}/", "threads/{}/steps/2/")
    return [
        *(f"audit/{page}" for page in ("", "?order=cost", "?before=end", "paths/", "costs/")),
        *(f"audit/{page}?{each}" for page in ("", "paths/", "costs/") for each in filters),
        *(f"audit/?order=cost&{each}" for each in filters),
        *(f"audit/{page}/" for page in ("readings", "integrity", "retention", f"records/{decided}")),
        *(page.format(decided) for page in of_thread),
        f"audit/threads/{decided}/branches/{move}/",
        *(page.format(long) for page in (*of_thread, "audit/threads/{}/?before=end")),
        f"audit/compare/?thread={decided}&thread={long}",
    ]


def time_pages(clients, rounds):
    addresses, taken = {}, {site: {} for site in clients}
    for turn in range(rounds + 1):  # the sites take turns, so that a busy machine slows both alike
        for site, client in clients.items():
            use(site)
            for index, address in enumerate(addresses.setdefault(site, pages())):
                began = time.perf_counter()
                assert client.get(f"/{address}").status_code == 200, address
                if turn:  # the first warms the caches
                    taken[site].setdefault(index, []).append(1000 * (time.perf_counter() - began))
    click.echo(f"{'small ms':>9}{'large ms':>9}{'ratio':>7}  page")
    ratios = []
    for index, address in enumerate(addresses[LARGE]):
        small, large = (statistics.median(taken[site][index]) for site in (SMALL, LARGE))
        ratios.append(large / small)
        click.echo(f"{small:9.0f}{large:9.0f}{ratios[-1]:7.1f}  /{address}")
    click.echo(f"Ratios: median {statistics.median(ratios):.1f}, worst {max(ratios):.1f}")
    return max(ratios)


def weigh_exports(clients):
    for rows, suffix in (("threads-with-content", "csv"), ("calls", "jsonl")):
        for site, client in clients.items():
            use(site)
            began, size, peak = time.perf_counter(), 0, 0
            for chunk in client.get("/audit/export/", {"rows": rows, "format": suffix}).streaming_content:
                size, peak = size + len(chunk), max(peak, psutil.Process().memory_info().rss)
            took = time.perf_counter() - began
            click.echo(
                f"{rows}.{suffix} of {site}: {size / 1e6:.1f} MB in {took:.0f} s, with {peak / 1e6:.0f} MB resident"
            )


if __name__ == "__main__":
    main()
