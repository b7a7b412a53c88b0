"""An installation with one of everything that pages can show."""

from datetime import timedelta

from audit.evals import cases
from audit.evals.checks import Judge
from audit.evals.runner import run_cases
from audit.evals.trials import SpendingCap
from review.actions import raise_expiring
from review.models import ReviewRequest
from tests.harness import ADA, pass_time, run, work
from tests.workflow.batches.test_uploads import upload
from tests.workflow.machine.refunds import refunds as modelled_refunds
from tests.workflow.web.refunds import Refunds, answer, moved_on
from vidima import END, START, Fatal, Flow, Input, Patch, Risk, State
from vidima.webhooks.views import add_webhook
from workflow.batches.actions import feed_batches
from workflow.models import Thread
from workflow.runtime.registry import add_flow

DIFF = "--- a/fees.py\n+++ b/fees.py\n@@ -1,3 +1,3 @@\n def fee(amount):\n-    return 3\n+    return amount / 100\n \n"


class Change(State):
    patch: Input[str]
    call: Input[dict[str, object]]
    lines: Input[list[dict[str, str]]]


class Letter(State):
    pages: Input[int]


def risk(claim):
    return Risk(p_error=0.2, harm_usd=claim.amount_usd, review_usd="1.50")


def fill_the_desk(client):
    """`client` is a reviewer's. Returns the requests that look unlike any other."""
    refunds = Refunds("claims", editable=True, risk=risk, auto_approve_low_risk=True)
    refunds.waiting("a trifle", amount_usd=1)
    answer(client, refunds.waiting("a wrong fee"), "rejected", "The fee is in our terms")
    sent_back = refunds.waiting("a double charge\u200b", amount_usd=500)
    answer(client, sent_back, "changes", "Say when it will arrive")
    moved_on(sent_back.thread_id)

    expiring = Refunds("wires", quorum=2, expires_after=timedelta(hours=1)).waiting("a late transfer")
    answer(client, expiring, "approved", "Seen the receipt")
    claimed = Refunds("payouts", passkey=True).waiting("a payout")
    client.post(f"/review/{claimed.id}/claim/")
    run(modelled_refunds().flow, text="a lost parcel")
    _release()
    work()
    pass_time(minutes=50)
    raise_expiring()
    return list(ReviewRequest.objects.order_by("opened_at"))


def fill_the_office(client):
    """`client` is an operator's. Returns the address of an upload's preview, to which no link leads."""
    flow = Flow("letters", Letter)

    @flow.pure()
    def read(letter, ctx):
        if not letter.pages:
            raise Fatal("it is blank")
        return Patch()

    flow.chain(START, read, END)
    add_flow(flow)
    add_webhook(url="http://localhost/never-called", events=["thread.failed"], by=ADA)
    client.post(upload(client, "pages\n0\n1\n"))
    feed_batches()
    work()
    cases.add_thread(Thread.objects.get(flow="letters", status="completed").id, by=ADA)
    for _ in range(2):
        run_cases(Judge(flow, SpendingCap(0)), cases.cases_of("letters"), by=ADA)
    return upload(client, "pages\n2\nmany\n")


def _release():
    """Two threads: one waits on a diff, and the other for reconciliation."""
    flow = Flow("release", Change)
    gate = flow.gate("ship", subject=Change.patch, evidence=[Change.call, Change.lines])

    @flow.non_idempotent(approval=gate)
    def deploy(change, ctx, patch):
        raise ConnectionResetError

    flow.chain(START, gate)
    flow.outcomes(gate, approved=deploy, rejected=END)
    flow.chain(deploy, END)
    call = {"tool": "deploy", "arguments": {"service": "billing", "budget_usd": "12.5"}}
    lines = [{"item": "Build", "cost_usd": "0.4"}, {"item": "Tests", "cost_usd": "12"}]
    run(flow, patch=DIFF, call=call, lines=lines)
    run(flow, patch=DIFF, call=call, lines=lines).decide()
