"""An installation with one of everything that pages can show."""

from datetime import timedelta

from review.expiry import raise_expiring
from review.models import Request
from tests.engine.refunds import refunds as modelled_refunds
from tests.harness import pass_time, run, work
from tests.web.refunds import Refunds, answer, moved_on
from vidima import END, START, Flow, Input, Risk, State

DIFF = "--- a/fees.py\n+++ b/fees.py\n@@ -1,3 +1,3 @@\n def fee(amount):\n-    return 3\n+    return amount / 100\n \n"


class Change(State):
    patch: Input[str]
    call: Input[dict[str, object]]
    lines: Input[list[dict[str, str]]]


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
    return list(Request.objects.order_by("opened_at"))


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
