"""Searches among 100,000 threads, against the plain list of threads. Exits 1 if one takes over three times as long.

python -m benchmarks.search
DATABASE_URL=postgres://... python -m benchmarks.search

On PostgreSQL it makes a database of its own on that server, and drops it.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from uuid import UUID

import click
import django
from django.core.management import call_command
from django.db import connection, transaction

from benchmarks.audit_pages import sql, use

DATABASE = "vidima_search_benchmark"
ORIGINALS = 100
MOST_TIMES_SLOWER = 3
SEARCHES = {
    "one customer": "customer500",
    "one reference": "INV-2024-00777",
    "a word in every thread": "everywhere",
    "two words in every thread": "everywhere always",
    "a word in the oldest 2%": "ancient",
    "two common words, never together": "odd even",
    "a common and a rare word": "everywhere customer500",
    "no match": "nowhere",
}


@click.command(help=__doc__)
@click.option("--threads", default=100_000)
@click.option("--rounds", default=5, help="Times that each page is opened; the median counts.")
def main(threads, rounds):
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(VIDIMA_HOME=home, DJANGO_SETTINGS_MODULE="vidima.settings")
        django.setup()
        server = connection.settings_dict["NAME"] if connection.vendor == "postgresql" else None
        if server:
            sql(f"CREATE DATABASE {DATABASE}")
            use(DATABASE)
        try:
            sql("SET synchronous_commit = off" if server else "PRAGMA synchronous = OFF")
            call_command("migrate", verbosity=0)
            run_originals()
            multiply(threads)
            if server:
                sql("VACUUM ANALYZE")
            worst = time_pages(rounds)
            if not server:
                time_purge()
        finally:
            if server:
                use(server)
                sql(f"DROP DATABASE {DATABASE}")
    sys.exit(worst > MOST_TIMES_SLOWER)


def run_originals():
    from audit.log.sealer import seal
    from audit.models import SearchEntry
    from audit.search.index import index_sealed_threads
    from tests.harness import run
    from vidima.examples.demo import TICKETS
    from vidima.examples.services import client as services
    from vidima.examples.support import flow as support
    from workflow import broker
    from workflow.signing.keys import ensure_keys

    ensure_keys()
    broker.wake = services.pay = services.send_mail = lambda *_, **__: None
    began = time.perf_counter()
    for number in range(ORIGINALS):
        run(support, **TICKETS[number % len(TICKETS)].values)
    ran = time.perf_counter() - began
    seal()
    began = time.perf_counter()
    index_sealed_threads()
    took = time.perf_counter() - began
    tokens = statistics.mean(len(entry.tokens.split()) for entry in SearchEntry.objects.all())
    click.echo(
        f"Indexing a thread of {tokens:.0f} terms: {1000 * took / ORIGINALS:.2f} ms, {took / ran:.1%} of its run"
    )


@transaction.atomic
def multiply(threads):
    """Each copy has its original's row and terms, and terms of its own."""
    from audit.models import SearchEntry
    from audit.search.index import hasher
    from audit.search.words import terms_in
    from benchmarks.audit_pages_data import _copy
    from workflow.models import Blob, Event, Thread

    chance, token_of = random.Random(1), hasher()
    originals = list(Thread.objects.values_list("id", "created_at"))
    field = Thread._meta.get_field

    def row(number):
        original, began = originals[number % ORIGINALS]
        text = f"everywhere always customer{number // 5} INV-2024-{number:05} {'odd' if number % 2 else 'even'}"
        tokens = map(token_of, terms_in(text + " ancient" * (number >= 0.98 * threads)))
        ids = (field("id").get_db_prep_value(id, connection) for id in (original, UUID(int=chance.getrandbits(128))))
        at = field("created_at").get_db_prep_value(began - timedelta(minutes=5 * number), connection)
        return (*ids, at, number, " " + " ".join(tokens))

    id, at, tokens = (each.db_type(connection) for each in (field("id"), field("created_at"), SearchEntry.tokens.field))
    sql(f"CREATE TEMPORARY TABLE copies (original {id}, copy {id}, began {at}, number integer, own {tokens})")
    with connection.cursor() as cursor:
        cursor.executemany("INSERT INTO copies VALUES (%s, %s, %s, %s, %s)", list(map(row, range(ORIGINALS, threads))))
    sql("ANALYZE copies")
    # These are the threads that the searches list, so each result has content from which to take its excerpt.
    shown = f"(number < 200 OR number = 777 OR number / 5 = 500 OR number - {0.98 * threads} BETWEEN 0 AND 60)"
    for model, key, changes, where in [
        (Thread, "id", {"created_at": "began"}, "true"),
        (SearchEntry, "thread_id", {"tokens": "tokens || own"}, "true"),
        (Event, "chain", {}, shown),
        (Blob, "chain", {}, shown),
    ]:
        _copy(model, {key: "copy", **changes}, f"JOIN copies ON t.{key} = original WHERE {where}")


def time_pages(rounds):
    from django.test import Client

    from workflow.models import Thread

    client = Client(headers={"Host": "localhost"})
    client.force_login(sign_up())
    searches = SEARCHES | {"a short id": str(Thread.objects.earliest("created_at").id)[:8]}
    pages = {"the plain list": ("/", {})} | {name: ("/audit/search/", {"q": q}) for name, q in searches.items()}
    taken, rows = {name: [] for name in pages}, {}
    for _ in range(rounds + 1):  # the pages take turns, so that a busy machine slows all alike
        for name, page in pages.items():
            began = time.perf_counter()
            response = client.get(*page)
            taken[name].append(1000 * (time.perf_counter() - began))
            assert response.status_code == 200, name
            rows[name] = response.content.count(b'class="cover"')
    medians = {name: statistics.median(times[1:]) for name, times in taken.items()}  # the first warms the caches
    click.echo(f"{Thread.objects.count():,} threads on {connection.vendor}\n{'ms':>6}{'ratio':>7}{'rows':>6}")
    for name, median in medians.items():
        click.echo(f"{median:6.0f}{median / medians['the plain list']:7.2f}{rows[name]:6}  {name}")
    return max(medians.values()) / medians["the plain list"]


def sign_up():
    from django.contrib.auth.models import Group, User

    from workflow.web.permissions import group_prefix

    user = User.objects.create(username="operator")
    user.groups.add(Group.objects.get_or_create(name=f"{group_prefix()}operator")[0])
    return user


def time_purge():
    from audit.models import SearchEntry
    from audit.search.index import purge_deleted_tokens

    SearchEntry.objects.earliest("id").delete()
    began = time.perf_counter()
    purge_deleted_tokens()
    click.echo(f"Merging the index after an erasure: {time.perf_counter() - began:.1f} s")


if __name__ == "__main__":
    main()
