"""The engine's frequent queries are prepared, and their plans follow the size of the tables."""

import threading
from contextlib import closing

import pytest
from django.contrib.contenttypes.models import ContentType
from django.db import connection

from workflow.store import cursors
from workflow.store.cursors import query

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

FIND = "SELECT id FROM growing WHERE id = %s"


def test_a_plan_made_for_a_small_table_is_dropped_after_a_slow_query(monkeypatch):
    def plan():
        [(name,)] = query("SELECT name FROM pg_prepared_statements WHERE statement = %s", FIND % "$1")
        return query(f"EXPLAIN EXECUTE {name}(1)")[0][0]

    connection.close()
    monkeypatch.setattr(cursors, "SLOW_SECONDS", 0)
    monkeypatch.setattr(cursors, "REPLAN_SECONDS", 3600)
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE TEMP TABLE growing (id int PRIMARY KEY); INSERT INTO growing VALUES (1); ANALYZE growing"
        )
        assert [query(FIND, 1) for _ in range(15)] == [[(1,)]] * 15
        cursor.execute("INSERT INTO growing SELECT generate_series(2, 20000)")
    assert plan().startswith("Seq Scan")

    monkeypatch.setattr(cursors, "REPLAN_SECONDS", 0)
    query(FIND, 1)
    monkeypatch.setattr(cursors, "REPLAN_SECONDS", 3600)

    assert plan().startswith("Index")
    connection.close()


def test_a_query_uses_the_new_connection_after_the_old_one_is_closed():
    before = query("SELECT pg_backend_pid()")
    connection.close()

    assert query("SELECT pg_backend_pid()") != before


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_an_iterator_that_is_collected_during_a_query_does_not_wait_for_that_query():
    def collect_during_a_query():
        with closing(connection):
            rows = ContentType.objects.iterator(1)
            next(rows)
            with connection.connection.lock:  # as psycopg holds it while it runs a query
                rows.close()
            answers.extend(query("SELECT 1"))

    answers = []
    thread = threading.Thread(target=collect_during_a_query, daemon=True)
    thread.start()
    thread.join(60)

    assert answers == [(1,)]
