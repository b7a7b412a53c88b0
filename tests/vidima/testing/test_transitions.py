from decimal import Decimal

import pytest

from tests.vidima.testing.flows import RATE, Order, orders
from vidima import END, START, Budget, Flow, InvalidInput, Model, NotPerformed, Patch, Price
from vidima.testing import REAL, Cost, InTurn, Unscripted, run_node

PART = {"parts": ["bolt", "gear"], "price": 9}


def test_a_node_gives_its_patch_its_edge_with_the_reason_and_the_next_status():
    result = run_node(orders().flow, "quote", {"total": 11})
    assert result.patch == Order.quote.set(11)
    assert (result.next, result.edge.label, result.edge.because) == ("review", "large", "the quote is 11")
    assert result.status == "waiting_for_human_review"


def test_the_next_node_does_not_run():
    world = orders()
    result = run_node(world.flow, "quote", {"total": 3})
    assert (result.next, result.status, world.notices) == ("notify", "running", {})


def test_a_scripted_reply_is_priced_at_the_rates_of_the_nodes_own_model():
    model = Model("openai:house", price=Price(input="1000", output="2000"), max_tokens=10)
    result = run_node(orders(model=model).flow, "rate", PART, script={RATE: "very good"}, item=1)
    assert result.patch == Order.ratings.add("very good")
    assert "Rate gear at 9" in result.content(result.calls[0].request_ref)
    assert result.cost == Cost(Decimal("0.01"), model_input_tokens=4, model_output_tokens=3, tool_calls=0)


@pytest.mark.parametrize(("reply", "cause"), [(" ", "empty"), ("long " * 2000, "cut off")], ids=["empty", "long"])
def test_a_scripted_reply_is_checked_as_a_real_one_is(reply, cause):
    result = run_node(orders().flow, "rate", PART, script={"rate": InTurn(reply, "fine")})
    assert [step.status for step in result.steps] == ["failed", "completed"]
    assert cause in result.calls[0].reason
    assert result.calls[0].cost_nanos > 0


def test_a_budget_refuses_a_scripted_call():
    result = run_node(orders(budget=Budget(usd="0.000001")).flow, "rate", PART, script={RATE: "fine"})
    assert (result.status, result.calls) == ("failed", [])
    with pytest.raises(AssertionError, match=r"No edge was taken.*over budget"):
        _ = result.edge


@pytest.mark.parametrize(("answer", "price"), [(5, 5), (len, 4), (KeyError("bolt"), 0), (KeyError, 0), (REAL, 2)])
def test_a_tool_answers_with_a_value_a_function_an_error_or_for_real(answer, price):
    world = orders()
    result = run_node(world.flow, "price", PART, script={world.price_of: answer})
    assert (result.state.price, result.cost.tool_calls) == (price, 1)
    assert world.looked_up == (["bolt"] if answer is REAL else [])


def test_a_scripted_result_must_have_the_tools_type():
    result = run_node(orders().flow, "price", PART, script={"price_of": "five"})
    assert result.status == "failed"
    assert "the result of the tool price_of was refused" in result.reason


def test_an_unscripted_call_fails_the_test_and_names_itself():
    world = orders()
    with pytest.raises(Unscripted, match=r"(?s)price called the tool `price_of`.*bolt"):
        run_node(world.flow, "price", PART)
    with pytest.raises(Unscripted, match=r"(?s)rate asked the prompt `rate`.*Rate bolt at 9"):
        run_node(world.flow, "rate", PART)
    with pytest.raises(Unscripted, match="that is turn 2, and the script has 1"):
        run_node(world.flow, "rate", PART, script={RATE: InTurn(" ")})
    assert world.looked_up == []


def test_no_handler_in_a_node_can_hide_an_unscripted_call():
    flow = Flow("careless", Order)

    @flow.recorded()
    def careless(o, ctx):
        try:
            ctx.ask(RATE, {"part": 1, "price": 1})
        except BaseException:
            return Patch()

    flow.chain(START, careless, END)
    with pytest.raises(Unscripted):
        run_node(flow, careless)


def test_an_assertion_in_a_scripted_function_fails_the_test():
    def respond(prompt):
        assert "gear" in prompt, "no gear"

    with pytest.raises(AssertionError, match="no gear"):
        run_node(orders().flow, "rate", PART, script={RATE: respond})


def test_a_guarded_effect_is_given_its_approvals():
    world = orders(quorum=2, passkey=True)
    result = run_node(world.flow, world.charge, {"quote": 40})
    assert (world.charges, result.next, result.status) == ([40], "signed", "waiting_for_event")


@pytest.mark.parametrize(
    ("error", "status"), [(NotPerformed(), "completed"), (OSError(), "waiting_for_reconciliation")]
)
def test_a_failing_effect_follows_its_class(error, status):
    world = orders()
    assert run_node(world.flow, world.charge, {"quote": 40}, script={world.charge: error}).status == status


def test_a_map_leads_to_its_first_branch_or_to_its_join():
    flow = orders().flow
    assert [run_node(flow, "begin", {"parts": parts}).next for parts in (["bolt"], [])] == ["price", "quote"]


@pytest.mark.parametrize("state", [{"totl": 1}, {"total": "many"}, {"ratings": "good"}])
def test_a_state_that_does_not_fit_is_refused_by_field(state):
    with pytest.raises(InvalidInput, match=next(iter(state))):
        run_node(orders().flow, "quote", state)
