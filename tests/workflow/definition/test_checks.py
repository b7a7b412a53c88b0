"""A flow that could run for ever, strand a thread or dodge a gate is refused when it loads."""

import subprocess
import sys
from datetime import timedelta

import pytest
from pydantic import BaseModel

from vidima import END, START, Append, Flow, FlowError, Input, Local, Patch, Replace, State, Sum


class Doc(State):
    text: Input[str]
    title: Replace[str]
    scratch: Local[str]
    items: Append[str]


@pytest.fixture
def flow():
    return Flow("f", Doc)


def node(flow, name, kind="pure", **options):
    def body(*arguments):
        return Patch()

    body.__name__ = name
    return getattr(flow, kind)(**options)(body)


def route(flow, after, **targets):
    flow.route(after, **targets)(lambda doc, ctx: None)


def guarded(flow, **options):
    gate = flow.gate("gate", subject=Doc.title, **options)
    return gate, node(flow, "pay", "non_idempotent", approval=gate, max_visits=2)


def refused(flow, message):
    with pytest.raises(FlowError, match=message):
        _ = flow.graph


def test_unreachable_nodes_and_missing_edges(flow):
    flow.chain(START, node(flow, "a"))
    flow.chain(node(flow, "b"), END)
    refused(flow, r"a has no way out.*\n.*b cannot be reached")


def test_a_loop_needs_a_cap(flow):
    a, b = node(flow, "a"), node(flow, "b")
    flow.chain(START, a, b)
    route(flow, b, again=a, done=END)
    refused(flow, "the loop [ab] → [ab] → [ab] has no cap")


def test_a_visits_fallback_cannot_lead_back_to_its_node(flow):
    a, b = node(flow, "a", max_visits=2), node(flow, "b")
    flow.chain(START, a)
    route(flow, a, again=a, done=END)
    flow.fallback(a, visits=b)
    flow.chain(b, a)
    refused(flow, "runs through a `visits` fallback")


def test_a_visits_fallback_may_lead_back_through_a_person(flow):
    a, gate = node(flow, "a", max_visits=2), flow.gate("gate", subject=Doc.title)
    flow.chain(START, a)
    route(flow, a, again=a, done=END)
    flow.fallback(a, visits=gate)
    flow.outcomes(gate, approved=a, rejected=END)
    assert flow.graph.nodes["a"].fallbacks == {"visits": "gate"}


@pytest.mark.parametrize("way", ["route", "rejected", "expired", "fallback", "loop", "map", "fork"])
def test_no_way_leads_around_a_gate(flow, way):
    gate, pay = guarded(flow, expires_after=timedelta(days=1))
    a, b = node(flow, "a"), node(flow, "b")
    flow.chain(START, a)
    route(flow, a, gate=gate, other=pay if way == "route" else END)
    flow.outcomes(
        gate, approved=b, rejected=pay if way == "rejected" else END, expired=pay if way == "expired" else END
    )
    if way == "fallback":
        flow.fallback(a, error=pay)
    if way == "map":
        flow.map(b, over=Doc.items, to=pay, join=END)
    elif way == "fork":
        flow.fork(b, to=[pay, pay], join=END)
    else:
        flow.chain(b, pay)
    route(flow, pay, done=END, again=pay if way == "loop" else END)
    refused(flow, r"pay can be reached from \w+ without a fresh approval by gate")


def test_both_gates_of_an_and_must_approve(flow):
    first, second = flow.gate("first", subject=Doc.title), flow.gate("second", subject=Doc.title)
    pay = node(flow, "pay", "idempotent", approval=first & second)
    flow.chain(START, first)
    flow.outcomes(first, approved=second, rejected=second)
    flow.outcomes(second, approved=pay, rejected=END)
    flow.chain(pay, END)
    refused(flow, "by first and second")


def test_two_branches_cannot_replace_one_field(flow):
    a, b = (node(flow, name, writes=[Doc.title, Doc.scratch, Doc.items]) for name in "ab")
    flow.fork(START, to=[a, b], join=END)
    flow.chain(a, END)
    flow.chain(b, END)
    refused(flow, "^Flow f: a and b run side by side and both replace `title`[^`]*$")


def test_the_items_of_a_map_cannot_replace_a_field(flow):
    a = node(flow, "a", writes=[Doc.title])
    flow.map(START, over=Doc.items, to=a, join=END)
    flow.chain(a, END)
    refused(flow, "a would replace `title` for every item")


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda flow: node(flow, "a", writes=[Doc.text]), "a would write `text`"),
        (lambda flow: [node(flow, "a"), node(flow, "a")], "already a node called a"),
        (lambda flow: node(flow, "a", "non_idempotent", attempts=2), "no option `attempts`"),
        (lambda flow: node(flow, "a", max_visits=0), "`max_visits` of a"),
        (lambda flow: node(flow, "a", timeout=5), "`timeout` of a"),
        (lambda flow: flow.chain(START, node(Flow("g", Doc), "a")), "is not a node of this flow"),
        (lambda flow: flow.chain(flow.gate("g", subject=Doc.title), END), "flow.outcomes"),
        (lambda flow: [flow.chain(START, END), flow.chain(START, END)], "START already has a way out"),
    ],
)
def test_mistakes_in_one_declaration_are_refused_on_its_line(flow, declare, message):
    with pytest.raises(FlowError, match=message):
        declare(flow)


@pytest.mark.parametrize("annotation", [str, Replace, Sum[float]])
def test_a_field_needs_a_merge_rule_that_fits(annotation):
    with pytest.raises(FlowError, match=r"Bad\.field"):
        type("Bad", (State,), {"__annotations__": {"field": annotation}})


def fingerprint(amount=int, **options):
    class Reply(BaseModel):
        value: amount

    class Small(State):
        reply: Replace[Reply]

    flow = Flow("f", Small)
    flow.chain(START, node(flow, "a", **options), END)
    return flow.graph.fingerprint


def test_the_fingerprint_covers_types_and_structure_but_not_limits():
    assert fingerprint() == fingerprint(attempts=9, timeout=timedelta(seconds=1))
    assert len({fingerprint(), fingerprint(amount=str), fingerprint(max_visits=2)}) == 3


def test_a_flow_is_written_and_checked_without_django_or_a_model_sdk():
    script = (
        "import sys; from vidima import *; f = Flow('f', State); f.chain(START, END); f.graph;"
        "print([name for name in ('django', 'celery', 'openai', 'pydantic_ai') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
