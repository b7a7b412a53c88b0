from decimal import Decimal

import pytest

from audit.bundles import export_bundle
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from audit.verifier.bundle import verify_bundle
from tests.audit.bundles.zips import files_of
from tests.audit.histories import ADMIN
from tests.harness import run
from vidima import END, START, Budget, Choice, Flow, Model, Patch, Price, State
from vidima.api.metrics import _threads
from vidima.testing import run_flow
from workflow.models import Thread
from workflow.serializers import summary
from workflow.signing.keys import keyring

LOCAL = Model("local", price=Price(input="1", output="2", cached="0"))


def charging(*model, kind="recorded", visits=1, limits=None, **tokens):
    flow = Flow("charging", type("Nothing", (State,), {}), **(limits or {}))

    @getattr(flow, kind)(max_visits=visits)
    def call(state, ctx):
        ctx.charge(*model, **tokens)
        return Patch()

    flow.chain(START, call)
    flow.route(call, again=call, done=END)(
        lambda state, ctx: Choice("again" if ctx.visit < visits else "done", because="so")
    )
    return flow


@pytest.mark.parametrize(
    ("model", "tokens", "usd"),
    [
        (LOCAL, {"input_tokens": 1000, "output_tokens": 100, "cached_tokens": 500}, Decimal("0.0007")),
        (LOCAL, {"input_tokens": 0, "output_tokens": 100}, Decimal("0.0002")),
        ("openai:gpt-4o-mini", {"input_tokens": 1000, "output_tokens": 100}, Decimal("0.00021")),
        ("unlisted", {"input_tokens": 1000, "output_tokens": 100}, None),
        (LOCAL, {}, None),
    ],
)
def test_a_charge_is_priced_or_unknown(model, tokens, usd):
    thread = run_flow(charging(model, **tokens))
    assert (thread.status, thread.cost.usd) == ("completed", usd)


@pytest.mark.parametrize("count", [-1, 1.5, "7", 10**9])
def test_a_wrong_count_fails_the_step_and_leaves_the_cost_unknown(count):
    thread = run_flow(charging(LOCAL, input_tokens=count, output_tokens=1))
    assert (thread.status, thread.cost.usd) == ("failed", None)


def test_a_pure_node_cannot_charge():
    assert run_flow(charging(LOCAL, kind="pure")).status == "failed"


@pytest.mark.parametrize("limits", [{"budget": Budget(usd="1.5")}, {"daily_usd": "1.5"}])
def test_a_loop_of_charges_stops_once_the_budget_is_used_up(limits, db, midday):
    thread = run(charging(LOCAL, visits=9, limits=limits, input_tokens=10**6, output_tokens=0))
    assert (thread.status, thread.row.cost_usd) == ("failed", 3)


def test_an_unknown_cost_is_not_shown_as_zero(db, person, client_of, tmp_path):
    thread = run(flow := charging("unlisted", input_tokens=10, output_tokens=1))
    verify_thread(thread.id)
    assert replay(transcript_of(thread.id), flow).difference is None
    assert summary(Thread.objects.get())["cost"]["usd"] is None

    export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)
    verify_bundle(tmp_path / "bundle.zip", keyring().trusted)
    assert "$0" not in files_of(tmp_path / "bundle.zip")["report.html"].decode()
    assert [str(family.samples[0].value) for family in _threads()][1:] == ["nan", "1"]

    client = client_of(person("ada", "admin", "operator", "auditor"))
    pages = ["/", f"/threads/{thread.id}/", f"/threads/{thread.id}/steps/1/", "/audit/costs/"]
    for page in pages:
        text = client.get(page, follow=True).content.decode()
        assert "unknown" in text, page
        assert "$0.00<" not in text.partition('class="chart')[0], page
