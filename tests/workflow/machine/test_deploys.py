"""A deploy strands nothing silently."""

from datetime import timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, NamedTuple, NewType

import pytest
from pydantic import ConfigDict, Field, PlainSerializer, create_model
from pydantic.alias_generators import to_camel

import vidima
from tests.harness import Handle, pass_time, run, work
from vidima import END, START, Flow, FlowError, Input, Patch, State
from workflow.models import Definition
from workflow.runtime.registry import add_flow, forget_added_flows
from workflow.store.queries import register

pytestmark = pytest.mark.django_db


class Note(State):
    text: Input[str] = Input("hello")


def publishing(*, gated, version=1, **options):
    flow = Flow("publishing", Note, version=version)

    @flow.pure(**options)
    def publish(note, ctx):
        return Patch()

    if gated:
        gate = flow.gate("gate", subject=Note.text)
        flow.outcomes(gate, approved=publish, rejected=END)
    flow.chain(START, gate if gated else publish)
    flow.chain(publish, END)
    return flow


def test_versions_run_side_by_side_and_new_threads_get_the_newest():
    old = run(publishing(gated=True))
    add_flow(publishing(gated=False, version=2))
    new = Handle(vidima.start("publishing", {}))
    old.decide()
    assert [(old.version, old.path), (new.version, new.path)] == [(1, ["gate", "publish"]), (2, ["publish"])]


def test_a_changed_graph_under_an_unchanged_version_is_refused_with_what_differs():
    run(publishing(gated=True))
    with pytest.raises(FlowError, match=r"(?s)still version 1.*the node gate was removed.*`edges` of the node START"):
        register(publishing(gated=False))


def test_a_version_without_threads_may_change_and_limits_always_may():
    register(publishing(gated=True))
    run(publishing(gated=False))
    register(publishing(gated=False, timeout=timedelta(seconds=7)))
    assert Definition.objects.get().graph.nodes["publish"].limits.timeout_seconds == 7


@pytest.mark.parametrize("version", [1, 2])
def test_a_thread_whose_code_is_gone_says_which_it_needs_and_goes_on_when_it_is_back(version):
    thread = run(publishing(gated=True))
    forget_added_flows()
    add_flow(publishing(gated=False, version=version))
    thread.decide()
    assert (thread.status, thread.cause, thread.path) == ("running", "no_definition", ["gate"])
    assert "publishing version 1" in thread.reason

    add_flow(publishing(gated=True))
    pass_time(seconds=31)
    work()
    assert thread.status == "completed"


def paying(annotation, paid):
    class Order(State):
        transfer: Input[annotation]

    flow = Flow("paying", Order)
    review = flow.gate("review", subject=Order.transfer)

    @flow.non_idempotent(approval=review)
    def pay(order, ctx, transfer):
        paid.append(transfer.value)
        return Patch()

    flow.chain(START, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, END)
    return flow


def with_fee(*, config=None, annotation=Decimal, **field):
    return create_model("Transfer", __config__=config, fee_usd=(annotation, Field(Decimal(25), **field)))


def accounts(*names):
    return NamedTuple("Accounts", [(name, str) for name in names])


Refund, Charge, Credit = (create_model(name, usd=(int, ...)) for name in ("Refund", "Charge", "Credit"))
FEE = {"fee_usd": 0}


@pytest.mark.parametrize(
    ("old", "value", "new", "named"),
    [
        (with_fee(), FEE, with_fee(alias="feeUsd"), r"transfer.fee_usd \(stored as\)` was fee_usd and is now feeUsd"),
        (with_fee(), FEE, with_fee(config=ConfigDict(alias_generator=to_camel)), "feeUsd"),
        (with_fee(), FEE, with_fee(annotation=Annotated[Decimal, PlainSerializer(str)]), "has a serializer"),
        (
            accounts("payer", "payee"),
            ["shop", "ana"],
            accounts("payee", "payer"),
            "transfer.payer .* was 0 and is now 1",
        ),
        (Enum("Way", {"IN": 1, "OUT": 2}), 1, Enum("Way", {"IN": 2, "OUT": 1}), "IN=1, OUT=2"),
        (NewType("Amount", int), 1, NewType("Amount", Decimal), "was int and is now Decimal"),
        (Refund | Charge, {"usd": 1}, Credit | Charge, "Refund"),
    ],
)
def test_a_deploy_that_would_read_an_approved_value_otherwise_is_refused(old, value, new, named):
    paid = []
    before, after = paying(old, paid), paying(new, paid)
    thread = run(before, transfer=value)
    with pytest.raises(FlowError, match=named):
        register(after)
    with pytest.raises(FlowError, match=named):
        vidima.start(after, {"transfer": value})

    add_flow(after)  # as in a worker that started before the first thread did
    thread.decide()
    assert (thread.cause, paid) == ("no_definition", [])

    add_flow(before)
    pass_time(seconds=31)
    work()
    assert paid == [before.fields["transfer"].codec.parse(value)]


def test_a_deploy_may_change_a_default_a_bound_or_an_input_alias():
    paid = []
    thread = run(paying(with_fee(), paid), transfer=FEE)
    after = paying(create_model("Renamed", fee_usd=(Decimal, Field(9, gt=5, validation_alias="fee"))), paid)
    register(after)
    add_flow(after)
    thread.decide()
    assert [each.fee_usd for each in paid] == [0]


def test_a_definition_of_format_1_takes_its_layout_from_the_code_that_is_loaded_next():
    paid = []
    thread = run(paying(with_fee(), paid), transfer=FEE)
    Definition.objects.update(layouts=None)
    register(paying(with_fee(), paid))
    with pytest.raises(FlowError, match="feeUsd"):
        register(paying(with_fee(alias="feeUsd"), paid))
    thread.decide()
    assert [each.fee_usd for each in paid] == [0]
