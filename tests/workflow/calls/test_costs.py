from decimal import Decimal
from typing import Annotated

import genai_prices
import pytest
from pydantic import AfterValidator

from tests.harness import run
from tests.workflow.calls import wire
from tests.workflow.calls.flows import ask, flow_of, statuses
from tests.workflow.calls.server import MODELS
from tests.workflow.calls.wire import Say
from vidima import Budget, Model, NotPerformed, Price, tool
from workflow.calls.price_table import list_price
from workflow.calls.prices import Usage, worst_cost
from workflow.money import to_nanos

pytestmark = pytest.mark.django_db


def test_cached_and_reasoning_tokens_are_each_priced_once(server, provider):
    server.will(Say(tokens=(1000, 300), cached=800, reasoning=200))
    thread = ask(Model(MODELS[provider], price=Price(input="10", output="30", cached="1")))
    (call,) = thread.calls()
    assert (call.input_tokens, call.output_tokens, call.usage["cached_tokens"]) == (1000, 300, 800)
    assert call.cost_usd == thread.cost_usd == Decimal(200 * 10 + 800 * 1 + 300 * 30) / 10**6
    assert call.price == {"input": "10", "output": "30", "cached": "1"}


def test_a_listed_price_is_used_and_kept_with_the_call(server, model):
    server.will(Say(tokens=(1000, 100), cached=400))
    (call,) = ask(model).calls()
    rate = {name: Decimal(call.price[name]) for name in ("input", "output", "cached")}
    assert call.cost_usd == (600 * rate["input"] + 400 * rate["cached"] + 100 * rate["output"]) / 10**6 > 0
    assert call.price["source"].startswith("genai-prices")


@pytest.mark.sqlite
@pytest.mark.parametrize("name", [*MODELS.values(), "anthropic:claude-sonnet-4-5"])
@pytest.mark.parametrize("input_tokens", [5_000, 200_000, 200_001])
def test_the_table_gives_what_its_own_library_does(name, input_tokens):
    provider, _, bare = name.partition(":")
    counts = {"cache_read_tokens": 1000, "cache_write_tokens": 2000}
    theirs = genai_prices.Usage(input_tokens=input_tokens, output_tokens=700, **counts)
    price = list_price(provider, bare)
    cost = price.cost(Usage(input_tokens, 700, cached_tokens=1000, cache_write_tokens=2000))
    assert cost == to_nanos(genai_prices.calc_price(theirs, bare, provider_id=provider).total_price)
    assert cost <= worst_cost(price, input_tokens, 700)


def test_an_unknown_price_is_unknown_and_a_dollar_budget_refuses_it(server, provider):
    unlisted = Model(f"{provider}:not-in-any-table")
    free_running, budgeted = ask(unlisted), ask(unlisted, budget=Budget(usd="5"))
    assert (free_running.status, free_running.cost_usd, free_running.input_tokens) == ("completed", None, 10)
    assert (budgeted.status, budgeted.cause, len(server.seen)) == ("failed", "budget", 1)
    assert "`price=` or set VIDIMA_MODEL_PRICE" in budgeted.reason


@pytest.mark.parametrize("tokens", [None, (0, 0), (10, 0), (-5, 5), (10, 10**12), ("many", 5), (None, None)])
@pytest.mark.filterwarnings("ignore")
def test_missing_or_senseless_counts_never_make_a_call_free(server, model, tokens):
    server.will(Say(tokens=tokens))
    (call,) = ask(model, attempts=1).calls()
    assert (call.estimated, call.cost_nanos) == (True, call.reserved_nanos)
    assert call.input_tokens + call.output_tokens == call.reserved_tokens


@pytest.mark.sqlite
def test_reasoning_that_only_the_total_counts_is_paid_for(server):
    server.will({**wire.openai(Say()), "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 915}})
    (call,) = ask().calls()
    assert (call.output_tokens, call.usage) == (905, {"reasoning_tokens": 900})


@pytest.mark.sqlite
def test_a_reply_whose_validator_raises_costs_its_tokens(server):
    server.will('"Atlantis"', '"Peru"')
    thread = ask(output=Annotated[str, AfterValidator(lambda country: {"Peru": "PE"}[country])])
    bad, good = thread.calls()
    assert (statuses(thread), thread.state["value"]) == (["failed", "completed"], "PE")
    assert (bad.cost_nanos, bad.estimated, "KeyError" in bad.reason) == (good.cost_nanos, False, True)


def test_a_reply_with_no_id_is_still_paid_for(server):
    server.will({name: value for name, value in wire.openai(Say()).items() if name != "id"})
    assert ask(attempts=1).cost_nanos > 0


def test_a_tool_costs_its_price_unless_it_certainly_did_nothing():
    outcomes = [NotPerformed("closed"), TimeoutError(), None]

    @tool(version="1", price="0.02")
    def look_up() -> int:
        if error := outcomes.pop(0):
            raise error
        return 7

    thread = run(flow_of(lambda ctx: ctx.call(look_up)))
    assert statuses(thread) == ["failed", "failed", "completed"]
    assert [(call.cost_nanos, call.estimated) for call in thread.calls()] == [
        (0, False),
        (20_000_000, True),
        (20_000_000, False),
    ]
    assert (thread.cost_usd, thread.tool_calls) == (Decimal("0.04"), 3)
