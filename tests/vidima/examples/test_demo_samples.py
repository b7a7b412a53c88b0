from collections import Counter
from time import monotonic
from types import SimpleNamespace

import pytest

from review import learning
from review.models import Decision, ReviewRequest
from tests.harness import pass_time, work
from vidima.examples import demo
from vidima.examples.payables.samples import ORDERS
from vidima.examples.services import client
from workflow.models import Event, Thread

pytestmark = pytest.mark.sqlite


def work_after(seconds):
    pass_time(seconds=1)  # for the ledger's rate
    work()


@pytest.mark.django_db(transaction=True)
def test_seeding_shows_every_kind_of_ticket_and_can_be_repeated(service, erp, configure, person, monkeypatch):
    configure(flows=demo.FLOWS)
    # This process is the workers too: they run whenever seeding waits for them.
    monkeypatch.setattr(demo, "time", SimpleNamespace(monotonic=monotonic, sleep=work_after))
    accounts = {role: person(f"the-{role}", role).username for role in ("operator", "reviewer", *demo.COST_CENTRES)}

    demo.seed(accounts)

    assert Counter(Thread.objects.values_list("flow", "status")) == {
        ("support", "completed"): 8,
        ("support", "waiting_for_human_review"): 6,
        ("dispute", "completed"): 2,
        ("dispute", "waiting_for_human_review"): 1,
        ("release", "waiting_for_human_review"): 1,
        ("release", "waiting_for_reconciliation"): 1,
        ("payables", "waiting_for_human_review"): 2,
        ("payables", "waiting_for_event"): 2,
        ("payables", "completed"): 1,
        ("payables", "cancelled"): 1,
        ("payables_vendor", "waiting_for_human_review"): 2,
    }
    assert Counter(Decision.objects.values_list("outcome", flat=True)) == {"approved": 3, "changes": 1, "rejected": 2}
    assert (
        ReviewRequest.objects.waiting().filter(thread=Decision.objects.get(outcome="changes").request.thread).exists()
    )
    ledgers, events = client.ledgers(), Event.objects.count()
    assert [payment["amount_usd"] for payment in ledgers["payments"]] == ["18.40"]

    demo.seed(accounts)

    assert (client.ledgers(), Event.objects.count()) == (ledgers, events)


def test_the_history_rejects_the_lines_that_were_not_delivered_and_pays_the_rest(
    erp, db, configure, person, monkeypatch
):
    configure(flows=demo.FLOWS)
    monkeypatch.setattr(demo, "time", SimpleNamespace(monotonic=monotonic, sleep=work_after))
    monkeypatch.setattr(demo, "HISTORY", ["PO-1020", "PO-1027"])
    demo.seed_history({role: person(role, role).username for role in ("operator", *demo.COST_CENTRES)})
    work_after(1)
    paid = {entry.order: entry.usd for _, entry in erp.books.payments}
    whole, short = ([line.amount_usd for line in ORDERS[order].lines] for order in demo.HISTORY)
    assert paid == {"PO-1020": sum(whole), "PO-1027": sum(short[1:])}
    assert sorted(learning.examples_of("payables", "review").values_list("wrong", flat=True)) == [False, True]
