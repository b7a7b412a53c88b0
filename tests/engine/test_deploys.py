"""A deploy strands nothing silently."""

from datetime import timedelta

import pytest

import vidima
from tests.harness import Handle, pass_time, run, work
from vidima import END, START, Flow, FlowError, Input, Patch, State
from workflow.definition.loading import add_flow, forget_added_flows
from workflow.engine.definitions import register
from workflow.models import Definition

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
