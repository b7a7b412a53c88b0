"""Sites of any size for the audit pages' benchmark: a few hundred threads that really ran, copied with SQL."""

import random

from django.contrib.auth.models import Group, User
from django.db import connection, transaction

from audit.index.update import COSTS, PATHS, catch_up
from audit.models import DailyCost, DailyPath, ThreadCost, ThreadEntry, ThreadTag
from tests.audit.views.letters import Letters
from tests.harness import ADA, BEN, CY, run
from vidima.examples.demo import TICKETS
from vidima.examples.services import client as services
from vidima.examples.support import flow as support
from workflow import broker
from workflow.models import Blob, Call, Event, StoredStep, Thread

ORIGINALS = 200
DAYS = 365
LONG = 10_000


def run_originals():
    """Three in four are support tickets; the rest loop up to 40 times, with retries, lost calls and unknown prices."""
    broker.wake = services.pay = services.send_mail = lambda *_, **__: None
    chance, letters = random.Random(1), Letters()
    User.objects.create(username="auditor").groups.add(Group.objects.get_or_create(name="auditor")[0])
    for number in range(ORIGINALS):
        if number % 4:
            thread = run(support, **chance.choice(TICKETS).values)
        else:
            begin = letters.run_with_a_lost_call if number % 100 == 0 else letters.run
            thread = begin(
                text="word " * chance.randrange(1, 200),
                rounds=chance.randint(1, 40),
                model=chance.choice(["small"] * 7 + ["large"] * 2 + ["odd"]),
                bad_replies=int(chance.random() < 0.1),
                needs_signing=chance.random() < 0.5,
            )
        if thread.requests() and chance.random() < 0.9:
            outcome = chance.choices(["approved", "rejected"], [4, 1])[0]
            thread.decide(outcome, comment="Checked.", by=chance.choice([ADA, BEN, CY]))
    catch_up()


@transaction.atomic
def multiply(threads):
    """Spread copies over a year. A copy has its steps, calls, moves and input, but no other events or content."""
    _sql("SET LOCAL session_replication_role = replica")  # skips the checks of foreign keys
    _sql(
        f"CREATE TEMPORARY TABLE copies ON COMMIT DROP AS SELECT id AS original, md5(id::text || n)::uuid AS copy, "
        f"created_at - random() * interval '{DAYS} days' AS began "
        f"FROM {Thread._meta.db_table}, generate_series(2, {threads // ORIGINALS}) n ORDER BY copy"
    )
    _sql("ANALYZE copies")
    day = "(began AT TIME ZONE 'UTC')::date"
    for model, key, changes, where in [
        (Thread, "id", {"created_at": "began"}, "true"),
        (StoredStep, "thread_id", {}, "true"),
        (Call, "thread_id", {}, "true"),
        (Event, "chain", {}, "kind = 'moved'"),
        (Blob, "chain", {}, f"digest IN (SELECT DISTINCT input_ref FROM {Thread._meta.db_table})"),
        (ThreadEntry, "id", {"created_at": "began", "day": day}, "true"),
        (ThreadCost, "thread_id", {"day": day}, "true"),
        (ThreadTag, "thread_id", {}, "true"),
    ]:
        _copy(model, {key: "copy", **changes}, f"JOIN copies ON t.{key} = original WHERE {where} ORDER BY copy")
    for sums, table, source in ((COSTS, DailyCost, ThreadCost), (PATHS, DailyPath, ThreadEntry)):
        table.objects.all().delete()
        keys, totals = (
            ", ".join(sums.keys),
            ("count(*)" if name == "threads" else f"sum({name})" for name in sums.amounts),
        )
        _sql(
            f"INSERT INTO {table._meta.db_table} ({keys}, {', '.join(sums.amounts)}) "
            f"SELECT {keys}, {', '.join(totals)} FROM {source._meta.db_table} GROUP BY {keys}"
        )


def make_a_long_thread():
    """One round of a loop, with its call and its three events, copied up to 10,000 steps."""
    thread = Letters("long").run(rounds=2)
    series = f", generate_series(3, {LONG}) n WHERE"
    later = "{} + n * interval '1 second'".format
    of_step = {"number": "n", "place": "n::text", "visit": "n", "started_at": later("finished_at")}
    _copy(StoredStep, of_step, f"{series} thread_id = '{thread.id}' AND number = 1")
    _copy(Call, {"number": "n", "step": "n"}, f"{series} thread_id = '{thread.id}' AND number = 1")
    data = "(data::jsonb || jsonb_build_object('place', n::text, 'step', n))::text"
    changes = {"seq": "seq + 3 * n", "at": later("at"), "data": data}
    _copy(Event, changes, f"{series} chain = '{thread.id}' AND seq BETWEEN 3 AND 5")
    Thread.objects.filter(id=thread.id).update(step_count=LONG, call_count=LONG)
    catch_up()


def _copy(model, changes, rest):
    columns = [field.column for field in model._meta.concrete_fields if not field.auto_created]
    names, values = (f'"{name}"' for name in columns), (changes.get(name, f't."{name}"') for name in columns)
    table = model._meta.db_table
    _sql(f"INSERT INTO {table} ({', '.join(names)}) SELECT {', '.join(values)} FROM {table} t {rest}")


def _sql(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
