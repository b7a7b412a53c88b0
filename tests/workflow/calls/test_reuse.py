import pytest

from tests.harness import run
from tests.workflow.calls.flows import SAY, ask, flow_of, statuses
from tests.workflow.calls.server import Refuse
from vidima import BadReply, tool

pytestmark = pytest.mark.django_db


def test_calls_that_completed_are_reused_even_where_two_are_equal(server, model):
    server.will("one", "two", Refuse(500), "three")
    thread = run(flow_of(lambda ctx: [ctx.ask(SAY, {"what": what}, model=model) for what in "aab"]))
    assert (thread.state["value"], len(server.seen)) == (["one", "two", "three"], 4)
    assert statuses(thread) == ["completed", "completed", "failed", "reused", "reused", "completed"]
    assert thread.cost_nanos == 3 * thread.calls()[0].cost_nanos


def test_a_tool_does_not_get_the_result_of_another_with_its_name():
    class Crm:
        @tool(version="1")
        def search(query: str) -> str:
            return "a customer"

    class Wiki:
        @tool(version="1")
        def search(query: str) -> str:
            return "a page"

    def work(ctx):
        tools = [Crm.search, Wiki.search] if ctx.attempt == 1 else [Wiki.search, Crm.search]
        found = [ctx.call(each, "Ada") for each in tools]
        return found if ctx.attempt > 1 else 1 / 0

    thread = run(flow_of(work))
    assert (thread.state["value"], statuses(thread)[2:]) == (["a page", "a customer"], ["reused", "reused"])


def test_a_changed_request_is_a_new_call_that_says_so(server):
    def work(ctx):
        said = ctx.ask(SAY, {"what": ctx.attempt})
        return said if ctx.attempt > 1 else 1 / 0

    thread = run(flow_of(work))
    assert [call.reason for call in thread.calls()] == ["", "its request differs from that of call 1"]


def test_a_reply_that_its_node_rejects_is_asked_for_afresh(server):
    server.will("fine", "rude", "polite")

    def work(ctx):
        said = [ctx.ask(SAY, {"what": what}) for what in "ab"]
        if said[1] == "rude":
            raise BadReply("It is rude.")
        return said

    thread = run(flow_of(work))
    assert statuses(thread) == ["completed", "rejected", "reused", "completed"]
    assert (thread.state["value"], thread.input_tokens) == (["fine", "polite"], 30)


def test_a_pure_node_may_make_no_calls(server):
    assert ("is pure" in ask(kind="pure").reason, server.seen) == (True, [])


@pytest.mark.parametrize("make", [object, lambda: map(str, [1]), lambda: {"rows": zip("a", "b", strict=True)}])
def test_arguments_that_cannot_be_recorded_are_refused(make):
    @tool(version="1")
    def use(thing: object) -> int:
        raise AssertionError

    assert "cannot be recorded" in run(flow_of(lambda ctx: ctx.call(use, make()))).reason
