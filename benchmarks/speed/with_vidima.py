"""A program that starts threads and waits for them. The work is done by a running `vidima up`."""

import os
import time
import uuid
from contextlib import closing, contextmanager
from functools import cache

import django
import psycopg
from django.db import connection, transaction

import vidima
from benchmarks.speed.contender import serve

django.setup()

from django.contrib.auth.models import Group, User  # noqa: E402

from review.actions import decide  # noqa: E402
from review.models import ReviewRequest  # noqa: E402
from workflow.models import Blob, Branch, Event, StoredStep, Thread  # noqa: E402
from workflow.store.queries import state_of  # noqa: E402
from workflow.store.sql import query  # noqa: E402

# A thread gets this mark in the commit that stops it. A trigger on the thread's own row would slow every step.
ANNOUNCE_COMPLETIONS = """
CREATE FUNCTION announce() RETURNS trigger LANGUAGE plpgsql AS
$$ BEGIN PERFORM pg_notify('completed', NEW.thread_id::text); RETURN NULL; END $$;
CREATE TRIGGER announce AFTER INSERT ON vidima_audit_unindexed FOR EACH ROW EXECUTE FUNCTION announce()
"""
PATIENCE_SECONDS = 300


def wait_for(thread_id, status="completed", *, every=0.002):
    while (
        found := query("SELECT status FROM vidima_workflow_thread WHERE id = %s", uuid.UUID(thread_id))[0][0]
    ) != status:
        assert found == "running", f"Thread {thread_id} is {found}"
        time.sleep(every)


def announce():
    """Polling would take from the worker's cores, so PostgreSQL says when a thread's last commit is through."""
    listener().execute(ANNOUNCE_COMPLETIONS)


@cache
def listener():
    return psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)


@contextmanager
def listening():
    if connection.vendor != "postgresql":
        yield None
        return
    listener().execute("LISTEN completed")
    with closing(listener().notifies(timeout=PATIENCE_SECONDS)) as completions:
        yield completions
    listener().execute("UNLISTEN completed")


def complete(kind, threads, steps, completions):
    started = [vidima.start(kind, {"steps": steps}) for _ in range(threads)]
    left = set(started)
    while left:
        if completions:
            left.discard(next(completions).payload)
        else:
            wait_for(left.pop())
    return started


def run(kind, threads, steps, at_once):
    counts = [threads] if at_once else [1] * threads
    with listening() as completions:
        began = time.perf_counter()
        started = [each for count in counts for each in complete(kind, count, steps, completions)]
        seconds = time.perf_counter() - began
    assert Thread.objects.filter(id__in=started, status="completed", step_count=steps).count() == threads
    return seconds


def waiting_request():
    thread_id = vidima.start("gated", {"steps": 0})
    wait_for(thread_id, "waiting_for_human_review")
    return ReviewRequest.objects.get(thread_id=thread_id)


def approve():
    """Seconds from an approval's commit to the first line of the effect that it unlocks."""
    reviewer, _ = User.objects.get_or_create(username="reviewer")
    reviewer.groups.add(Group.objects.get_or_create(name="reviewer")[0])
    request, committed = waiting_request(), []
    time.sleep(0.3)  # until every process is idle
    with transaction.atomic():
        transaction.on_commit(lambda: committed.append(time.time()))  # ahead of the message
        decide(
            request, by=reviewer, outcome="approved", manifest_digest=request.manifest_digest, authenticated="password"
        )
    wait_for(str(request.thread_id), every=0.05)
    return state_of(Thread.objects.get(pk=request.thread_id))["began"] - committed[0]


def crowd(threads):
    """Copy a thread that waits at its gate, with its rows."""
    original = waiting_request().thread_id
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE TEMP TABLE copies AS SELECT gen_random_uuid() AS id FROM generate_series(1, %s)", [threads]
        )
        for model in (Thread, Branch, StoredStep, Event, Blob, ReviewRequest):
            columns = [field.column for field in model._meta.concrete_fields if not field.auto_created]
            owner = next(name for name in ("thread_id", "chain", "id") if name in columns)
            fresh = {"id": "gen_random_uuid()", owner: "copies.id"}
            cursor.execute(
                f"INSERT INTO {model._meta.db_table} ({', '.join(map(connection.ops.quote_name, columns))}) "
                f"SELECT {', '.join(fresh.get(name, f'source.{name}') for name in columns)} "
                f"FROM {model._meta.db_table} source, copies WHERE source.{owner} = %s",
                [original],
            )
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
    return Thread.objects.filter(status="waiting_for_human_review").count()


serve(run=run, announce=announce, approve=approve, crowd=crowd)
