import pytest
from django.db import connection

from audit import retention
from audit.enums import AuditKind
from audit.integrity.database import verify_database
from audit.log.sealer import current_checkpoint
from audit.models import Leaf, Tombstone
from audit.retention import due_threads, enforce, enforce_on_schedule, place_hold, release_hold, set_periods
from review.models import Decision, ReviewRequest
from tests.audit.histories import ADMIN, finished, reconciled, waiting
from tests.harness import ADA, Handle, in_parallel, pass_time, run, work
from tests.tampering import tampering
from tests.workflow.children.trips import Tour, tour, trips
from tests.workflow.machine.refunds import refunds
from vidima import END, START, Flow, Patch
from workflow.errors import Refused
from workflow.machine.chain import INSTALLATION
from workflow.models import Blob, Call, Event, Step, Thread
from workflow.repairs import fork_thread
from workflow.store.transaction import installation_chain


def due():
    return [(each.thread_id, each.action) for each in due_threads()]


def test_content_goes_first_and_then_the_rest(db, tmp_path):
    thread = reconciled()
    (kept := tmp_path / "kept.checkpoint").write_text(current_checkpoint())
    set_periods("tickets", ADMIN, content_days=30, metadata_days=365)
    pass_time(days=29)
    assert due() == []

    pass_time(days=2)
    assert (due(), thread.erased_at) == ([(thread.id, "erase")], None)
    enforce_on_schedule()
    assert (due(), thread.events()[-1].actor, thread.state) == ([], "sweeper", {})
    assert thread.steps()

    pass_time(days=335)
    assert due() == [(thread.id, "expire")]
    enforce_on_schedule()
    assert not any(model.objects.exists() for model in (Thread, Step, Call, Blob, ReviewRequest, Decision))
    assert (thread.events(), Leaf.objects.filter(chain=thread.id).count()) == ([], 2)
    assert verify_database(kept=[kept])["expired"] == 1


def test_live_and_held_threads_and_other_flows_are_left(db, monkeypatch):
    monkeypatch.setattr(retention, "THREADS_PER_QUERY", 2)
    live, held, other = waiting(), finished(), run(refunds(first_amount=0).flow, text="nothing to pay")
    for _ in range(3):
        waiting().decide("rejected", comment="no")
    place_hold(held.id, ADMIN, reason="a claim in court")
    set_periods("tickets", ADMIN, content_days=None, metadata_days=1)
    pass_time(days=2)

    assert [refusal for _, refusal in enforce(ADMIN)] == [None] * 3
    assert set(Thread.objects.filter(erased_at=None).values_list("id", flat=True)) == {live.id, held.id, other.id}
    release_hold(held.id, ADMIN, reason="settled")
    assert due() == [(held.id, "expire")]


def test_two_sweepers_leave_one_tombstone(transactional_db):
    finished(), finished()
    set_periods("tickets", ADMIN, content_days=0, metadata_days=0)
    assert in_parallel(enforce_on_schedule, enforce_on_schedule) == [None, None]
    assert Tombstone.objects.count() == Event.objects.filter(chain=INSTALLATION, kind="thread.expired").count() == 2
    assert verify_database()["expired"] == 2


def test_sql_cannot_get_the_server_to_sign_a_deletion(db):
    thread = finished()
    long_ago = thread.created_at.replace(year=2000)
    set_periods("tickets", ADMIN, content_days=30, metadata_days=30)
    with tampering(connection):
        Thread.objects.update(created_at=long_ago, finished_at=long_ago)
    ((_, refusal),) = enforce(ADMIN)
    assert "differs from the events" in refusal

    with installation_chain() as chain:
        chain.append(AuditKind.RETENTION_SET, ADA, {"flow": "tickets", "content_days": 0, "metadata_days": 0})
    with pytest.raises(Refused, match="cannot be trusted: it has no signature"):
        enforce_on_schedule()
    assert thread.state["text"]


@pytest.mark.parametrize(
    ("flow", "content", "metadata", "words"),
    [("tikets", 1, 2, "no flow called"), ("tickets", 3, 2, "longer than metadata"), ("tickets", 10**9, None, "0 to")],
)
def test_periods_that_make_no_sense_are_refused(db, flow, content, metadata, words):
    waiting()
    with pytest.raises(Refused, match=words):
        set_periods(flow, ADMIN, content_days=content, metadata_days=metadata)


def test_a_child_does_not_expire_while_an_erasure_from_above_must_find_its_own_child(db):
    top = Flow("top", Tour)
    top.chain(START, top.call("tour", tour(trips().child), inputs=lambda state: {"cities": state.cities}), END)
    thread = run(top, cities=["Oslo"])
    Handle(Thread.objects.get(flow="tour").id).decide()
    set_periods("tour", ADMIN, content_days=30, metadata_days=30)
    set_periods("stay", ADMIN, content_days=365, metadata_days=365)
    pass_time(days=31)
    [(_, refusal)] = enforce(ADMIN)
    assert f"An erasure of thread {thread.id} finds" in refusal
    retention.erase_thread(thread.id, ADMIN, reason="Asked for")
    assert [refusal for _, refusal in enforce(ADMIN)] == [None]
    assert sorted(Thread.objects.exclude(erased_at=None).values_list("flow", flat=True)) == ["stay", "top"]


def test_a_fork_does_not_expire_while_an_erasure_of_its_source_must_find_its_own_fork(db):
    def fork(thread_id):
        forked = fork_thread(thread_id, 1, {}, by=ADA, authenticated="password", reason="Again").id
        work()
        return forked

    flow = Flow("note", Tour)
    flow.chain(START, flow.pure(name="rest")(lambda state, ctx: Patch()), END)
    source = run(flow, cities=["Oslo"])
    middle = fork(source.id)
    pass_time(days=20)
    last = fork(middle)
    place_hold(source.id, ADMIN, reason="A claim")
    set_periods("note", ADMIN, content_days=30, metadata_days=30)
    pass_time(days=11)
    enforce_on_schedule()
    release_hold(source.id, ADMIN, reason="Settled")
    retention.erase_thread(source.id, ADMIN, reason="Asked for")
    assert Thread.objects.get(id=last).erased_at
