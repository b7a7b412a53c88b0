"""Keys as release 0.1 stored them, once the migrations have converted them."""

import json
from hashlib import sha256
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

import vidima as python
from tests.vidima.entry.conftest import WAYS
from vidima import Refused
from workflow.batches.actions import feed_batches
from workflow.models import Batch, BatchRow, Delivery, KeyCheck, Thread

pytestmark = pytest.mark.usefixtures("orders")


def unsalted(text):
    return sha256(text.encode()).hexdigest()


@pytest.fixture
def hash_keys(monkeypatch):
    migration = import_module("workflow.migrations.0003_keys_and_outcome")
    monkeypatch.setattr(migration, "ROWS_AT_ONCE", 1)
    return lambda: migration.hash_keys(apps, SimpleNamespace(connection=connection))


def test_a_key_that_started_a_thread_for_each_account_matches_each_by_every_way(ways, hash_keys):
    inputs = {"python": {"text": "a", "line": {"usd": "5.0"}}, "otto": {"text": "b"}, "olga": {"text": "c"}}
    by = {"python": None, "otto": "otto", "olga": "olga"}
    threads = {way: python.start("orders", values, by=by[way]) for way, values in inputs.items()}
    twins = {name: python.start("orders", {"text": "same"}, by=name) for name in ("otto", "olga")}
    Thread.objects.filter(id=threads["python"]).update(key_digest=unsalted("k"))
    MigrationExecutor(connection).migrate([("vidima", "0001_initial")])
    try:
        old = MigrationExecutor(connection).loader.project_state(("vidima", "0001_initial")).apps
        for name, twin in twins.items():
            for key, thread in (("k", threads[name]), ("twin", twin)):
                old.get_model("vidima", "StartKey").objects.create(
                    thread_id=thread, actor=name, key_digest=unsalted(key)
                )
        hash_keys()
    finally:
        executor = MigrationExecutor(connection)
        executor.migrate(executor.loader.graph.leaf_nodes())

    for way in WAYS:
        assert {first: ways.start(way, values, "k") for first, values in inputs.items()} == threads
        assert ways.start(way, {"text": "same"}, "twin") == twins.get(way, twins["otto"])
        with pytest.raises(Refused, match="other inputs"):
            ways.start(way, {"text": "a", "line": {"usd": 6}}, "k")
    assert Thread.objects.count() == 5
    assert not Thread.objects.filter(key_digest__in=[unsalted("k"), unsalted("twin")]).exists()


def test_send_keys_still_match(ways, hash_keys):
    thread = python.start("orders", {"text": "a"})
    for key in ("1", "2"):
        python.send(thread, "payment", key)
        Delivery.objects.filter(key_digest=None).update(key_digest=unsalted(key))
    hash_keys()
    for way in WAYS:
        ways.send(way, thread, 2, "2")
        with pytest.raises(Refused, match="another value"):
            ways.send(way, thread, 2, "1")
    assert Delivery.objects.count() == 2


def test_a_batch_that_was_half_started_goes_on_and_its_file_still_matches(vidima, orders, hash_keys):
    content = "text\na\nb\n"
    first, _ = vidima("start", "orders", "--file", "-", input=content).stdout.split()
    keys = [f"row/1/{unsalted('may')}/{unsalted(row)}/1" for row in ('[["text","a"]]', '[["text","b"]]')]
    file = json.dumps([orders.graph.fingerprint, [2, 3], [], keys], separators=(",", ":"))
    Batch.objects.update(digest=unsalted(file), feeding=True)
    Thread.objects.filter(id=first).update(key_digest=unsalted(keys[0]))
    held = {"format": 1, "key": keys[1], "values": {"text": "b"}}
    BatchRow.objects.filter(line=3).update(state="not_started", thread=None, held=held)
    BatchRow.objects.update(digest=None, sent=None)
    KeyCheck.objects.all().delete()
    hash_keys()
    feed_batches()

    second = str(BatchRow.objects.get(line=3).thread_id)
    start = ("start", "orders", "--file", "-", "--key", "may")
    assert (vidima(*start, input=content).stdout.split(), Batch.objects.count()) == ([first, second], 1)
    assert vidima(*start, input="text\nb\na\n").stdout.split() == [second, first]


def test_a_database_without_keys_needs_no_secret(configure, tmp_path, hash_keys):
    configure(home=tmp_path)
    hash_keys()
    assert not KeyCheck.objects.exists()
