"""Chains, routes, loops, fallbacks and what a node may touch."""

import pytest

import vidima
from tests.harness import run, work
from vidima import END, FAIL, START, Append, Choice, Fatal, Flow, Input, InvalidInput, Replace, State, Sum
from workflow.actions import retry_thread
from workflow.machine.chain import event_hash
from workflow.machine.enums import PROGRAM
from workflow.models import Thread

pytestmark = pytest.mark.django_db


class Tally(State):
    goal: Input[int] = Input(3)
    count: Sum[int]
    log: Append[str]
    unset: Replace[str]


def looping(*, fallback=False, route=None):
    flow = Flow("looping", Tally, facts=[Tally.count])

    @flow.pure(writes=[Tally.count], max_visits=3)
    def add(t, ctx):
        return Tally.count.add(1)

    def decide(t, ctx):
        return Choice("done" if t.count >= t.goal else "again", because=f"{t.count} of {t.goal}")

    flow.route(add, again=add, done=END, stop=FAIL)(route or decide)
    flow.chain(START, add)
    if fallback:

        @flow.pure(writes=[Tally.log])
        def apologise(t, ctx):
            return Tally.log.add(ctx.failure.node, ctx.failure.reason)

        flow.fallback(add, visits=apologise)
        flow.chain(apologise, END)
    return flow


def single(body, **options):
    flow = Flow("single", Tally)
    flow.chain(START, flow.pure(**options)(body), END)
    return flow


def test_every_edge_is_on_record_with_its_reason():
    thread = run(looping(), goal=2)
    assert [(move.source, move.label, move.target, move.because) for move in thread.moves] == [
        ("START", "next", "add", None),
        ("add", "again", "add", "1 of 2"),
        ("add", "done", "END", "2 of 2"),
    ]
    assert (thread.status, thread.facts, thread.current_nodes) == ("completed", {"count": 2}, [])
    assert [step.visit for step in thread.steps()] == [1, 2]


def test_events_form_a_chain_that_ends_at_the_threads_head():
    thread, previous = run(looping()), ""
    for seq, event in enumerate(thread.events(), start=1):
        link = {name: getattr(event, name) for name in ("chain", "kind", "at", "actor", "actor_name", "data")}
        previous = event_hash(**link, seq=seq, previous=previous)
        assert event.hash == previous
    assert thread.head == previous


def test_a_loop_fails_at_its_cap_and_a_retry_gives_it_another_round():
    thread = run(looping(), goal=5)
    assert (thread.status, thread.reason, thread.path) == ("failed", "add reached its cap of 3 visits", ["add"] * 3)
    retry_thread(thread.id, by=PROGRAM, reason="go on")
    work()
    assert (thread.status, [step.visit for step in thread.steps()]) == ("completed", [1, 2, 3, 4, 5])


def test_a_loop_at_its_cap_takes_its_fallback():
    thread = run(looping(fallback=True), goal=5)
    assert (thread.status, thread.state["log"]) == ("completed", ["add", "add reached its cap of 3 visits"])


def test_the_edge_to_fail_gives_the_thread_its_reason():
    thread = run(looping(route=lambda t, ctx: Choice("stop", because="no such customer")))
    assert (thread.status, thread.reason) == ("failed", "no such customer")


@pytest.mark.parametrize(
    ("route", "why"),
    [
        (lambda t, ctx: 1 / 0, "ZeroDivisionError"),
        (lambda t, ctx: Choice("elsewhere", because=""), "its labels are again, done, stop"),
        (lambda t, ctx: "done", "not a Choice"),
    ],
)
def test_a_bad_route_fails_the_thread_and_keeps_the_patch(route, why):
    thread = run(looping(route=route))
    assert (thread.status, thread.state["count"], thread.steps()[0].status) == ("failed", 1, "completed")
    assert why in thread.reason


def test_retrying_after_a_bad_route_does_not_run_its_node_again():
    answers = [Choice("done", because="mended"), None]
    thread = run(looping(route=lambda t, ctx: answers.pop()))
    retry_thread(thread.id, by=PROGRAM, reason="mended")
    work()
    assert (thread.status, thread.state["count"], len(thread.steps())) == ("completed", 1, 1)


def test_the_step_limit_ends_any_thread(configure):
    configure(max_steps=2)
    thread = run(looping())
    assert (thread.status, thread.cause, len(thread.steps())) == ("failed", "steps", 2)


def writes_elsewhere(t, ctx):
    return Tally.log.add("x")


def reads_hidden(t, ctx):
    return t.count


def reads_unset(t, ctx):
    return t.unset


def assigns(t, ctx):
    t.count = 1


def returns_nothing(t, ctx):
    pass


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (writes_elsewhere, "`log` is not among the node's writes"),
        (reads_hidden, "`count` is not among the node's reads"),
        (reads_unset, "`unset` was read before it was set"),
        (assigns, "return a patch for `count`"),
        (returns_nothing, "returned NoneType, not a Patch"),
    ],
)
def test_misusing_the_state_fails_at_once_and_names_the_node(body, why):
    thread = run(single(body, reads=[Tally.unset]))
    assert (thread.status, len(thread.steps())) == ("failed", 1)
    assert thread.reason.startswith(body.__name__)
    assert why in thread.reason


@pytest.mark.parametrize(("error", "attempts"), [(ValueError, 3), (Fatal, 1), (SystemExit, 3)])
def test_a_node_that_raises_gets_its_attempts_unless_it_is_fatal(error, attempts):
    def flaky(t, ctx):
        raise error("down")

    thread = run(single(flaky))
    assert (thread.status, thread.current_nodes) == ("failed", ["flaky"])
    assert [step.attempt for step in thread.steps()] == list(range(1, attempts + 1))


def test_a_key_starts_one_thread():
    flow = looping()
    first = vidima.start(flow, {}, key="order 1")
    assert vidima.start(flow, {}, key="order 1") == first != vidima.start(flow, {}, key="order 2")


def test_bad_inputs_are_all_named_and_start_nothing():
    with pytest.raises(InvalidInput) as refusal:
        vidima.start(looping(), {"goal": "many", "count": 1})
    assert refusal.value.problems.keys() == {"goal", "count"}
    assert not Thread.objects.exists()
