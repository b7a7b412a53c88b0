"""The database's owner changes, deletes, inserts and reorders rows, with every guard and constraint out of the way."""

from datetime import datetime, timedelta
from uuid import UUID, uuid4

import pytest
from django.db import connection, models, transaction

from audit.integrity.database import verify_database
from audit.log.sealer import current_checkpoint, seal
from audit.models import Hold, Leaf, Log, Tombstone
from audit.retention import enforce, place_hold, set_periods
from review.models import Alarm, Decision, LateResult, ReviewRequest, UnknownOutcome
from tests.audit.histories import ADMIN, finished, reconciled, waiting
from tests.tampering import rehash, tampering
from workflow.errors import Unverified
from workflow.machine.blobs import new_blob
from workflow.machine.chain import INSTALLATION
from workflow.models import Blob, Call, Definition, Delivery, Event, Installation, StoredStep, Thread, Unsealed
from workflow.models.fields import JSONText
from workflow.store import clock

pytestmark = pytest.mark.django_db

# Columns that no event states. docs/evidence.md lists them.
UNCOVERED = {
    Thread: {"key_digest", "key_rank", "input_digests", "bulk", "priority", "current_nodes", "revision", "updated_at"},
    Delivery: {"key_digest", "value_digests"},
    Decision: {"id"},
    UnknownOutcome: {"probe", "probed_at", "probe_error_ref"},
    LateResult: {"id"},
    Alarm: {"id"},
    Definition: {"created_at", "layouts", "defaults", "was_moved_from", "team"},
    Installation: {"retired_keys"},
    Log: {"sealed_at", "published_size", "published_at"},
}
# Of the tables that other features add columns to, those that state what happened.
COVERED = {
    ReviewRequest: {
        *("id", "thread_id", "step", "seq", "flow", "gate", "role", "manifest_data", "manifest_digest"),
        *("status", "opened_at", "closed_at", "place", "against_policy", "spot_check"),
    },
}
TABLES = [
    *(Event, Blob, Thread, StoredStep, Call, Delivery, ReviewRequest, Decision, UnknownOutcome, LateResult, Alarm),
    *(Definition, Installation, Hold, Leaf, Log, Tombstone),
]


class History:
    """One expired thread, one that has ended and is on hold, and one that waits."""

    def __init__(self):
        self.expired = finished()
        set_periods("tickets", ADMIN, content_days=0, metadata_days=0)
        assert [refusal for _, refusal in enforce(ADMIN)] == [None]
        self.thread, self.other = reconciled(), waiting()
        place_hold(self.thread.id, ADMIN, reason="a claim in court")
        self.checkpoint, self.shift = current_checkpoint(), clock.shift

    def rows(self, model):
        path = {Decision: "request__thread_id", Thread: "id", Event: "chain", Blob: "chain"}.get(model, "thread_id")
        of_all = model in (Alarm, Definition, Installation, Leaf, Log, Tombstone)
        return model.objects.filter(**{} if of_all else {path: self.thread.id}).order_by("pk")

    def fault_after(self, tamper):
        with transaction.atomic():
            with tampering(connection):
                tamper()
            try:
                verify_database(kept=[self.kept])
            except Unverified as fault:
                return str(fault)
            finally:
                transaction.set_rollback(True)
        return None


@pytest.fixture(scope="module")
def stored(for_module):
    with for_module():
        return History()


@pytest.fixture
def history(stored, tmp_path):
    """With a checkpoint that is kept elsewhere."""
    clock.shift, stored.kept = stored.shift, tmp_path / "kept.checkpoint"
    stored.kept.write_text(stored.checkpoint)
    assert verify_database(kept=[stored.kept])["threads"] == 2
    return stored


def another(field, value):
    if isinstance(field, JSONText):
        return {**(value if isinstance(value, dict) else {}), "version": 99}
    if value is None:
        return datetime.now().astimezone() if isinstance(field, models.DateTimeField) else 77
    changes = {
        bool: lambda: not value,
        int: lambda: value + 1000,
        str: lambda: value[:-1] + ("1" if value.endswith("0") else "0"),
        bytes: lambda: value + b"!",
        datetime: lambda: value + timedelta(microseconds=1),
        UUID: uuid4,
    }
    return changes[type(value)]()


def columns(model):
    fields = [field for field in model._meta.concrete_fields if field.attname not in UNCOVERED.get(model, ())]
    return [field for field in fields if model not in COVERED or field.attname in COVERED[model]]


def delete(rows):
    """With no cascade."""
    rows._raw_delete(rows.db)


def assert_named(fault, model):
    assert fault is not None, model
    names = {
        Leaf: ["leaf", "leaves"],
        Log: ["checkpoint"],
        Installation: ["installation"],
        Decision: ["decision"],
        Alarm: ["alarm"],
    }
    assert any(name in fault for name in names.get(model, ["thread "])), fault


def test_a_change_to_any_column_is_caught(history):
    for model, field in [(table, column) for table in TABLES for column in columns(table)]:
        row = history.rows(model).last()
        change = {field.attname: another(field, getattr(row, field.attname))}
        fault = history.fault_after(lambda: model.objects.filter(pk=row.pk).update(**change))  # noqa: B023
        assert fault, field
        assert_named(fault, model)
        if model in (StoredStep, Call) and field not in model._meta.pk_fields:
            assert fault == f"thread {row.thread_id}: {'call' if model is Call else 'step'} {row.number} " + (
                f"differs from the events in `{field.attname}`"
            )


def test_a_deleted_row_is_caught(history):
    for model in TABLES:
        keys = tuple(history.rows(model).values_list("pk", flat=True))
        for gone in dict.fromkeys([(keys[0],), (keys[len(keys) // 2],), (keys[-1],), keys]):
            assert_named(history.fault_after(lambda: delete(model.objects.filter(pk__in=gone))), model)  # noqa: B023


def test_an_inserted_row_is_caught(history):
    thread, blob = history.thread.id, new_blob(history.thread.id, b"planted")
    open_request = ReviewRequest.objects.get(thread_id=history.other.id)
    cases = [
        (Event, {"seq": history.thread.seq + 1}, "does not match its hash"),
        (Event, {"seq": 0}, "event 0 stands in its place"),
        (Event, {"chain": uuid4()}, "never started"),
        (Blob, {"digest": blob.digest, "salt": blob.salt, "body": blob.body}, "is named by no event"),
        (Thread, {"id": uuid4()}, "event 1 is missing"),
        (StoredStep, {"number": 999, "place": "99"}, "step 999 has a row, but no event"),
        (StoredStep, {"number": 999, "place": "99", "status": "running"}, "step 999 has a row, but no event"),
        (Call, {"number": 999}, "call 999 has a row, but no event"),
        (Call, {"number": 999, "status": "running"}, "call 999 has a row, but no event"),
        (Delivery, {"seq": 999}, "the delivery of event 999 has a row, but no such event"),
        (ReviewRequest, {"id": uuid4(), "seq": 999}, "the request of event 999 has a row, but no such event"),
        (Decision, {"id": None, "request_id": open_request.id}, "has a row, but no such event"),
        (UnknownOutcome, {"id": uuid4(), "seq": 999}, "the reconciliation of event 999 has a row"),
        (LateResult, {"id": None, "seq": 999}, "the late result of event 999 has a row"),
        (Alarm, {"id": None, "seq": 999}, "the alarm of event 999 has a row"),
        (Hold, {"thread_id": history.other.id}, "which no event placed"),
        (Leaf, {"index": Leaf.objects.count()}, "a leaf outside"),
        (Leaf, {"index": -1}, "a leaf outside"),
        (Tombstone, {"chain": thread, "seq": 999}, "it has a tombstone, though it has not expired"),
        (Tombstone, {"chain": uuid4(), "seq": 1}, "points to no signed expiry"),
    ]
    for model, changes, words in cases:
        row = {**history.rows(model).values().last(), **changes}
        assert words in str(history.fault_after(lambda: model.objects.bulk_create([model(**row)]))), model  # noqa: B023


@pytest.mark.parametrize(
    ("model", "position"),
    [
        (Event, "seq"),
        (StoredStep, "number"),
        (Call, "number"),
        (ReviewRequest, "seq"),
        (Decision, "seq"),
        (Leaf, "index"),
    ],
)
def test_reordered_rows_are_caught(history, model, position):
    rows = history.rows(model)
    first, second = rows.order_by(position).values_list(position, flat=True)[:2]

    def swap():
        for old, new in [(first, 999), (second, first), (999, second)]:
            rows.filter(**{position: old}).update(**{position: new})

    assert_named(history.fault_after(swap), model)


def test_swapped_content_is_caught(history):
    one, other = history.rows(Blob)[:2]
    fault = history.fault_after(lambda: Blob.objects.filter(pk=one.pk).update(salt=other.salt, body=other.body))
    assert fault == f"thread {one.chain}: the content of blob {one.digest[:12]} has been altered"


def test_a_chain_hashed_again_no_longer_matches_its_leaf(history):
    def rewrite():
        Event.objects.filter(chain=history.other.id, seq=2).update(actor="user:7")
        rehash(history.other.id)

    assert "are not those sealed in leaf" in history.fault_after(rewrite)


def test_a_signature_does_not_survive_a_change_before_it(history):
    def rewrite():
        Event.objects.filter(chain=history.thread.id, seq=2).update(actor="user:7")
        rehash(history.thread.id)

    assert "(gate.decided): its statement was signed for another `head`" in history.fault_after(rewrite)


def remove_thread(thread):
    delete(Decision.objects.filter(request__thread_id=thread.id))
    Thread.objects.filter(id=thread.id).delete()
    for model in (Event, Blob):
        delete(model.objects.filter(chain=thread.id))


def test_a_deleted_thread_is_named_by_its_leaves(history):
    fault = history.fault_after(lambda: remove_thread(history.other))
    assert fault.startswith(f"thread {history.other.id}: it was deleted with no tombstone")


def test_a_log_built_again_without_a_thread_needs_the_kept_checkpoint_to_show(history):
    origin_note = Log.objects.get().note

    def start_again():
        remove_thread(history.other)
        delete(Hold.objects.all())
        remove_thread(history.thread)
        for model in (Leaf, Log, Tombstone, Installation):
            delete(model.objects.all())
        delete(Event.objects.filter(chain=INSTALLATION))
        finished()
        seal()
        assert verify_database()["threads"] == 1

    assert origin_note.splitlines()[0] in history.fault_after(start_again)


def test_a_rollback_shows_against_the_kept_checkpoint_even_once_the_log_has_grown_again(history):
    with transaction.atomic():
        waiting("lost in the rollback")
        history.kept.write_text(current_checkpoint())
        transaction.set_rollback(True)
    assert verify_database()["threads"] == 2
    assert "the log was rolled back" in history.fault_after(lambda: None)
    waiting(), waiting(), seal()
    assert "the log was rewritten" in history.fault_after(lambda: None)


def test_an_event_slipped_in_past_the_sealer_is_caught(history):
    def append():
        last = Event.objects.filter(chain=history.other.id).values().last()
        Event.objects.create(**{**last, "seq": last["seq"] + 1, "kind": "note", "data": {}})
        rehash(history.other.id)

    assert "is neither sealed nor waiting to be" in history.fault_after(append)


def test_a_mark_tells_of_a_thread_deleted_before_it_was_sealed(history):
    unsealed = waiting()

    def remove():
        remove_thread(unsealed)
        seal()

    assert Unsealed._meta.db_table in history.fault_after(remove)


def test_the_sealer_does_not_sign_over_changed_leaves(history):
    waiting()
    with tampering(connection):
        Leaf.objects.update(head="0" * 64, subtrees=b"")
    with pytest.raises(Unverified, match="nothing more is sealed"):
        seal()
    assert Log.objects.get().note == history.kept.read_text()


def test_a_row_that_cannot_be_parsed_is_a_fault_like_any_other(history):
    def spoil():
        with connection.cursor() as cursor:
            cursor.execute(f"UPDATE {Event._meta.db_table} SET data = '{{' WHERE seq = 5")

    assert f"a row of {Event._meta.db_table}" in history.fault_after(spoil)
