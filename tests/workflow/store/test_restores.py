"""A database that has lost commits. Here its rows are put back as they were, as after a failover."""

from contextlib import contextmanager
from itertools import count
from uuid import UUID, uuid4

import pytest
from django.apps import apps
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, transaction
from pydantic import BaseModel, Field

import vidima
from audit.events import Signer
from audit.integrity.database import verify_database, verify_thread
from audit.log.sealer import seal
from audit.log.triggers import drop_triggers, install_triggers
from audit.retention import erase_thread, expire_thread
from audit.rotation import rotate_key
from review.models import UnknownOutcome
from tests import harness
from vidima import END, START, Append, Fatal, Flow, Input, Patch, State
from workflow.actions import retry_thread
from workflow.batches.actions import feed_batches
from workflow.health import check_restore
from workflow.models import DatabaseOids, LostEffect, Thread
from workflow.repairs import fork_thread
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.signing.keys import ensure_keys
from workflow.store import restores

pytestmark = pytest.mark.django_db(transaction=True)
HELD = "waiting_for_reconciliation"


class Refund(State):
    order: Input[str]


class Shop:
    def __init__(self, kind="non_idempotent"):
        self.flow, self.paid, self.faults = Flow("refund", Refund), [], []

        @self.flow.pure()
        def prepare(state, ctx):
            if self.faults:
                raise self.faults.pop()
            return Patch()

        @getattr(self.flow, kind)()
        def pay(state, ctx):
            self.paid.append(state.order)
            return Patch()

        self.flow.chain(START, prepare, pay, END)

    def start(self, order, key=None):
        return harness.Handle(vidima.start(self.flow, {"order": order}, key=key))

    def run(self, order, key=None):
        thread = self.start(order, key)
        harness.work()
        return thread


@pytest.fixture
def shop():
    return Shop()


@contextmanager
def lost():
    """Whatever commits inside is lost at the end."""
    own = [model._meta for model in apps.get_models() if model._meta.app_label.startswith("vidima")]
    tables = [meta.db_table for meta in own if meta.managed]
    with connection.cursor() as cursor:
        for table in tables:
            cursor.execute(f"CREATE TEMPORARY TABLE saved_{table} AS SELECT * FROM {table}")
        yield
        drop_triggers("default")
        with transaction.atomic():
            for table in tables:
                cursor.execute(f"DELETE FROM {table}")
                cursor.execute(f"INSERT INTO {table} SELECT * FROM saved_{table}")
                cursor.execute(f"DROP TABLE saved_{table}")
        install_triggers("default")


def acknowledge():
    return restores.hold_effects(by=harness.ADA)


def test_every_effect_is_held_until_a_person_has_looked(shop):
    thread = shop.start("a")
    with lost():
        harness.work()
    new = shop.run("b")
    assert (thread.status, new.status, shop.paid) == (HELD, HELD, ["a"])
    assert "a worker started it at" in thread.steps("pay")[0].reason
    assert "no record of 1 effect " in check_restore()[0].advice

    new.settle("run_again")
    assert acknowledge() == 1
    shop.run("c")
    assert (thread.status, shop.paid, check_restore()) == (HELD, ["a", "b", "c"], [])


def test_the_pages_say_why_effects_are_held(shop, person, client_of):
    with lost():
        shop.run("a")
    restores.detect()
    admin = client_of(person("ada", "admin"))

    def pages():
        return [admin.get(url).text for url in ("/", "/reconcile/")]

    assert all("is an earlier copy" in page and "<code>vidima restored</code>" in page for page in pages())
    acknowledge()
    assert not any("is an earlier copy" in page for page in pages())


def test_a_database_that_has_since_done_more_work_is_still_behind(shop, configure, tmp_path):
    configure(marks=tmp_path / "one")
    with lost():
        shop.run("a", key="a")
    configure(marks=tmp_path / "another machine")
    for order in "bcd":
        shop.run(order)
    assert not check_restore()

    configure(marks=tmp_path / "one")
    restores.detect()
    configure(marks=tmp_path / "another machine")
    assert shop.run("e").status == HELD
    acknowledge()
    assert (shop.run("a", key="a").status, shop.paid) == (HELD, list("abcd"))


@pytest.mark.parametrize(("kind", "key"), [("non_idempotent", "k"), ("non_idempotent", None), ("idempotent", "k")])
def test_a_lost_thread_that_is_started_again_is_held(kind, key):
    shop = Shop(kind)
    with lost():
        first_key = shop.run("a", key).steps("pay")[0].idempotency_key
    assert acknowledge() == 0
    again, other = shop.run("a", key), shop.run("b")
    assert (again.status, other.status, shop.paid) == (HELD, "completed", ["a", "b"])
    assert f"under the key {first_key}" in again.steps("pay")[0].reason
    assert shop.run("a").status == "completed"  # one lost thread holds one later thread


def test_rows_of_a_file_that_is_sent_again_are_held_if_they_were_paid(shop, person, client_of):
    operator = client_of(person("ada", "operator"))
    add_flow(shop.flow)

    def send(rows):
        file = SimpleUploadedFile("may.csv", rows)
        operator.post(operator.post("/batches/new/", {"flow": "refund", "file": file}).url)
        feed_batches()
        harness.work()

    with lost():
        send(b"order\na\nb\n")
    acknowledge()
    send(b"order\nc\nb\na\n")
    assert sorted(shop.paid) == ["a", "b", "c"]
    assert Thread.objects.filter(status=HELD).count() == 2


def test_an_answer_from_before_the_loss_does_not_let_the_effect_run_again(shop):
    thread = shop.start("a")
    restores.restore_notice().parent.mkdir(exist_ok=True)
    restores.restore_notice().touch()
    harness.work()
    acknowledge()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "work", lambda: None)
        thread.settle("run_again")
    with lost():
        harness.work()
    harness.work()
    assert (thread.status, shop.paid) == (HELD, ["a"])


def test_a_lost_mark_is_found_behind_the_mark_of_an_earlier_claim(shop):
    shop.run("a")
    [earlier] = restores.newest_first(restores.mark_file())
    with lost():
        shop.run("b")
    restores.append(restores.mark_file(), earlier)  # its worker was slow to write it
    restores.detect()
    assert LostEffect.objects.count() == 1


def test_a_worker_whose_claim_was_lost_does_not_act(shop):
    thread = shop.start("a")
    thread.claim(shop.flow).perform().commit()
    with lost():
        slow = thread.claim(shop.flow)
    harness.work()
    slow.perform()
    assert (thread.status, shop.paid) == ("completed", ["a"])


def test_crashes_and_expiry_raise_no_alarm(shop):
    for dies_after_its_mark in (False, True):
        thread = shop.start("a")
        thread.claim(shop.flow).perform().commit()
        job = thread.claim(shop.flow).job
        if dies_after_its_mark:
            assert restores.admit(job) is None
    with restores.mark_file().open("ab") as file:
        file.write(b'\n{"format":1,"thr')
    expired = shop.run("b")
    Thread.objects.filter(id=expired.id).update(erased_at=expired.updated_at)
    expire_thread(expired.id, Signer.command(), days=1)
    assert (shop.run("c").status, shop.paid, check_restore()) == ("completed", ["b", "c"], [])
    assert len(list(restores.newest_first(restores.mark_file()))) == 3


def test_an_effect_whose_mark_cannot_be_written_does_not_start(shop, configure, tmp_path):
    (tmp_path / "file").touch()
    configure(marks=tmp_path / "file")
    thread = shop.run("a")
    assert (thread.status, shop.paid) == ("failed", [])
    assert "its mark cannot be written" in thread.reason


def test_a_loaded_dump_is_found_without_any_mark(shop):
    if connection.vendor != "postgresql":
        pytest.skip("SQLite's file has no ids that a copy changes")
    restores.detect()
    DatabaseOids.objects.update(value="1/2")
    assert shop.run("a").status == HELD
    acknowledge()
    assert shop.run("b").status == "completed"


def test_a_failed_thread_is_held_when_retried_and_a_new_one_is_not(shop):
    shop.faults.append(Fatal("not yet"))
    failed = shop.run("a")
    assert acknowledge() == 1
    retry_thread(failed.id, by=harness.ADA, reason="fixed")
    shop.run("b")
    assert (failed.status, shop.paid) == (HELD, ["b"])


def gated(paid):
    flow = Flow("gated", Refund)
    gate = flow.gate("review", subject=Refund.order)
    pay = flow.non_idempotent(name="pay", approval=gate)(lambda state, ctx, order: paid.append(ctx.key) or Patch())
    flow.chain(START, gate)
    flow.outcomes(gate, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


@pytest.mark.parametrize("later", ["started again", "fork", "fork of one started again"])
def test_after_the_acknowledgement_the_page_names_the_key_of_the_lost_effect(later, person, client_of):
    flow = gated(paid := [])
    thread = harness.run(flow, order="a") if later == "fork" else None
    with lost():
        (thread or harness.run(flow, order="a")).decide()
    if later == "started again":
        thread = harness.run(flow, order="a")
    acknowledge()
    thread = thread or harness.run(flow, order="a")
    if "fork" in later:
        thread = harness.Handle(fork_thread(thread.id, 1, {}, by=harness.ADA, authenticated="password", reason="r").id)
        harness.work()
    thread.decide()
    [key] = paid
    page = client_of(person("ada", "admin")).get(f"/reconcile/{UnknownOutcome.objects.get().id}/")
    assert thread.status == HELD and key in page.text
    verify_database()


def test_the_children_of_a_thread_that_is_started_again_are_held_whatever_their_inputs(shop):
    flow, numbers = Flow("parent", Refund), count()
    calls = [flow.call(name, shop.flow, inputs=lambda state: {"order": str(next(numbers))}) for name in "xy"]
    flow.fork(START, to=calls, join=(done := flow.pure(name="done")(lambda state, ctx: Patch())))
    for call in calls:
        flow.chain(call, done)
    flow.chain(done, END)
    with lost():
        harness.run(flow, order="a")
    acknowledge()
    other, again, third = (harness.run(flow, order=order) for order in "baa")
    assert (other.status, third.status, len(shop.paid)) == ("completed", "completed", 6)
    for child in Thread.objects.filter(parent_id=again.id):
        assert all(each.key in harness.Handle(child.id).reason for each in LostEffect.objects.all())


def test_the_same_inputs_are_recognised_despite_random_and_new_defaults():
    class Order(BaseModel):
        number: int
        id: UUID = Field(default_factory=uuid4)

    class Old(State):
        order: Input[Order]

    class New(Old):
        currency: Input[str] = "USD"
        notes: Append[str]

    def start(state):
        forget_added_flows()
        flow = Flow("orders", state)
        flow.chain(START, flow.non_idempotent(name="pay")(lambda state, ctx: Patch()), END)
        return harness.run(flow, order={"number": 1})

    with lost():
        start(Old)
    acknowledge()
    assert start(New).status == HELD


@pytest.mark.sqlite
def test_a_thread_that_a_restore_brings_back_verifies_after_its_expiry_and_a_rotation(configure, tmp_path):
    configure(home=tmp_path)
    ensure_keys()
    thread = harness.run(gated([]), order="a")
    thread.decide()
    seal()
    with lost():
        erase_thread(thread.id, Signer.command(), reason="Its period has passed")
        expire_thread(thread.id, Signer.command(), days=1)
        rotate_key(Signer.command())
    verify_thread(thread.id)
    assert thread.state == {"order": "a"}
