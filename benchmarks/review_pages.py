"""The queue and a request's page, with 100 threads and with 100,000: `python -m benchmarks.review_pages`.

It makes two scratch databases, on the server of DATABASE_URL if that is set. Pages are fetched from each in turn, so
that other load on the machine falls on both alike. It fails if a page takes over twice as long, or more queries.
"""

import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from urllib.parse import urlsplit

import django

from tests.servers import postgres_database

SIZES = {"small": (100, 100), "large": (100_000, 10_000)}  # threads, and how many of them wait
ROUNDS, FETCHES = 10, 5


def main():
    with ExitStack() as stack:
        home = os.environ["VIDIMA_HOME"] = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ["DJANGO_SETTINGS_MODULE"] = "vidima.settings"
        server = os.environ.get("DATABASE_URL")
        names = {
            size: urlsplit(stack.enter_context(postgres_database(server))).path[1:] if server else f"{home}/{size}.db"
            for size in SIZES
        }
        django.setup()
        desks = {size: fill(names[size], *SIZES[size]) for size in SIZES}
        return report(*measure(names, desks))


def use(name):
    from django.db import connection

    connection.close()
    connection.settings_dict["NAME"] = name
    return connection


def fill(name, threads, waiting):
    """Two threads go through the engine, and SQL copies their rows. Returns a reviewer's client and its pages."""
    from django.contrib.auth.models import Group, User
    from django.core.management import call_command
    from django.test import Client

    from review.models import ReviewRequest
    from tests.workflow.web.refunds import Refunds, answer, moved_on
    from vidima import Risk
    from workflow.runtime.registry import forget_added_flows
    from workflow.signing.keys import ensure_keys

    connection = use(name)
    call_command("migrate", verbosity=0)
    ensure_keys()
    forget_added_flows()
    person, client = User.objects.create(username="reviewer"), Client(headers={"Host": "localhost"})
    person.groups.set(Group.objects.get_or_create(name=role)[0] for role in ("reviewer", "finance"))
    client.force_login(person)

    flow = Refunds(risk=lambda claim: Risk(p_error=0.1, harm_usd=claim.amount_usd, review_usd="1"))
    still_open = flow.waiting()
    copy_thread(connection, still_open, waiting - 1)
    if threads > waiting:
        answer(client, decided := flow.waiting(), "approved")
        moved_on(decided.thread_id)
        copy_thread(connection, decided, threads - waiting - 1)
    if connection.vendor == "postgresql":  # as autovacuum would have by now
        connection.cursor().execute("VACUUM ANALYZE")
    assert (ReviewRequest.objects.count(), ReviewRequest.objects.waiting().count()) == (threads, waiting)
    return client, {"queue": "/review/", "request": f"/review/{still_open.id}/", "search": "/review/?q=double"}


def copy_thread(connection, request, copies):
    """Everything that these pages read: the thread, its blobs, its request and its decision."""
    from review.models import Decision, ReviewRequest
    from workflow.models import Blob, Thread

    new_id = "gen_random_uuid()" if connection.vendor == "postgresql" else "lower(hex(randomblob(16)))"
    cursor = connection.cursor()
    cursor.execute(
        f"CREATE TEMPORARY TABLE copies AS WITH RECURSIVE numbers(n) AS"
        f" (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {copies}) SELECT n, {new_id} AS fresh FROM numbers"
    )

    def copy(model, key, value, **changed):
        columns = [field.column for field in model._meta.concrete_fields if field is not model._meta.auto_field]
        values = [changed.get(column, f'"{column}"') for column in columns]
        names, table = ", ".join(f'"{column}"' for column in columns), model._meta.db_table
        select = f"SELECT {', '.join(values)} FROM {table}, copies WHERE {key} = %s"
        cursor.execute(f"INSERT INTO {table} ({names}) {select}", [value.hex])

    scattered = '"rank" + (n * 7919 %% 1000) / 100.0'
    role = "CASE WHEN n %% 4 = 0 THEN 'finance' ELSE role END"
    copy(Thread, "id", request.thread_id, id="fresh")
    copy(Blob, "chain", request.thread_id, chain="fresh")
    copy(ReviewRequest, "id", request.id, id="fresh", thread_id="fresh", rank=scattered, role=role)
    copy(Decision, "request_id", request.id, request_id="fresh")
    cursor.execute("DROP TABLE copies")


def measure(names, desks):
    from django.test.utils import CaptureQueriesContext

    times, queries = defaultdict(list), {}
    for _ in range(ROUNDS):
        for size, (client, pages) in desks.items():
            connection = use(names[size])
            for page, url in pages.items():
                with CaptureQueriesContext(connection) as captured:  # which also warms the new connection
                    assert client.get(url).status_code == 200
                queries[page, size] = len(captured)
                for _ in range(FETCHES):
                    start = time.perf_counter()
                    client.get(url)
                    times[page, size].append(time.perf_counter() - start)
    connection.close()
    return {key: median(taken) * 1000 for key, taken in times.items()}, queries


def report(ms, queries):
    print(f"{'page':8} {'100':>9} {'100,000':>9} {'ratio':>6}  queries")
    holds = True
    for page in dict.fromkeys(page for page, _ in ms):
        small, large, counts = ms[page, "small"], ms[page, "large"], [queries[page, size] for size in SIZES]
        print(f"{page:8} {small:6.1f} ms {large:6.1f} ms {large / small:6.2f}  {counts[0]} and {counts[1]}")
        holds &= page == "search" or (large <= 2 * small and counts[0] == counts[1])
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
