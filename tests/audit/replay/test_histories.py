"""Whatever befell a thread, unchanged code replays it alike, and reaches nothing outside."""

import random
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest

import vidima
from audit.evals.cases import case_from
from audit.evals.checks import BUILT_IN
from audit.evals.trials import SpendingCap, try_case
from audit.replay import transcript_of
from tests.harness import ADA, BEN, pass_time, run, start, work
from tests.vidima.testing.flows import RATE, Order, orders, rater
from tests.workflow.machine.effects import around
from vidima import END, START, BadReply, Budget, Fatal, Flow, Model, NotPerformed, Patch, Refused, Risk, tool
from workflow.actions import cancel_thread, raise_budget, retry_thread
from workflow.machine.enums import Answer
from workflow.workspaces import Repository, Workspace

LARGE = ["bolt", "gear", "unknown part"]


def never(name, text):
    pytest.fail("The model was asked.")


@pytest.fixture
def alike(difference):
    def check(thread, **options):
        today = orders(model=rater(never), **options)
        revision = thread.revision
        assert difference(thread, today.flow) is None
        assert (today.looked_up, today.charges, today.notices, thread.revision) == ([], [], {}, revision)

    return check


def test_a_map_an_edit_an_effect_and_a_wait_at_every_stop(alike):
    world = orders(model=rater(), quorum=2)
    thread = start(world.flow, parts=LARGE)
    for move_on in (
        work,
        lambda: thread.decide("edited", edit=20),
        lambda: thread.decide(by=ADA),
        lambda: thread.answer("approved", by=BEN),
        work,
        lambda: vidima.send(thread.id, "signed", "Ada"),
        work,
    ):
        move_on()
        alike(thread, quorum=2)
    assert (thread.status, world.charges) == ("completed", [20])


@pytest.mark.parametrize("answers", [[], [Answer.HAPPENED], [Answer.RUN_AGAIN, Answer.RUN_AGAIN], [Answer.GIVE_UP]])
def test_a_reconciliation(alike, answers):
    world = orders(model=rater())
    world.trouble += [OSError("reset"), OSError("reset")]
    thread = run(world.flow, parts=LARGE)
    thread.decide()
    for answer in answers:
        thread.settle(answer, output={"receipt": "by hand"})
    assert len(thread.events("effect.settled")) == len(answers)
    alike(thread)


def test_an_effect_that_was_not_performed(alike):
    world = orders(model=rater())
    world.trouble.append(NotPerformed("declined"))
    thread = run(world.flow, parts=LARGE)
    thread.decide()
    assert thread.moves[-1].label == "error"
    alike(thread)


def test_an_expiry_and_a_deadline(alike):
    world = orders(model=rater())
    expiring, waiting = run(world.flow, parts=LARGE), run(world.flow, parts=LARGE)
    waiting.decide()
    pass_time(days=8)
    work()
    for thread in (expiring, waiting):
        assert thread.status == "completed"
        alike(thread)


def test_an_approval_by_policy(alike, configure):
    configure(spot_check_share=0)
    options = {"auto_approve_low_risk": True, "risk": lambda o: Risk(p_error=0, harm_usd="1", review_usd="1")}
    thread = run(orders(model=rater(), **options).flow, parts=LARGE)
    assert thread.current_nodes == ["signed"]
    alike(thread, **options)


@pytest.mark.parametrize("trouble", [" ", ConnectionError("down"), Fatal("bad key")], ids=repr)
def test_a_model_that_fails_the_thread_and_an_operators_retry(alike, trouble):
    def respond(name, text):
        if broken and isinstance(trouble, Exception):
            raise trouble
        return trouble if broken else "fine"

    broken = True
    thread = run(orders(model=rater(respond)).flow, parts=LARGE)
    assert thread.status == "failed"
    alike(thread)
    broken = False
    retry_thread(thread.id, by=ADA, reason="mended")
    work()
    assert thread.current_nodes == ["review"]
    alike(thread)


def test_a_budget_that_ran_out_and_was_raised(alike):
    thread = run(orders(model=rater(), budget=Budget(tool_calls=1)).flow, parts=LARGE)
    assert thread.cause == "budget"
    alike(thread)
    raise_budget(thread.id, Budget(tool_calls=9), by=ADA, authenticated="password", reason="more")
    work()
    assert thread.current_nodes == ["review"]
    alike(thread)


@pytest.mark.parametrize("seed", range(12))
def test_workers_that_finish_in_any_order_die_or_are_cancelled(alike, seed):
    chance, world = random.Random(seed), orders(model=rater())
    thread, busy = start(world.flow, parts=LARGE), []
    for _ in range(chance.randint(10, 60)):
        roll = chance.random()
        if roll < 0.4 and (worker := thread.claim(world.flow)):
            busy.append(worker)
        elif roll < 0.85 and busy:
            busy.pop(chance.randrange(len(busy))).perform().commit()
        elif 0.85 < roll < 0.93:
            for worker in busy[:1]:
                worker.perform()
            pass_time(minutes=1)
        elif thread.requests():
            thread.answer("approved")
        elif roll > 0.99:
            with suppress(Refused):
                cancel_thread(thread.id, by=ADA, reason="stop")
    alike(thread)


def test_a_branch_that_reached_end_while_its_sibling_ran(difference):
    flow = Flow("race", Order)
    nodes = {}
    for name in ("begin", "slow", "slower", "quick", "join"):

        def body(o, ctx, name=name):
            return Order.ratings.add(name)

        body.__name__ = name
        nodes[name] = flow.pure(writes=[Order.ratings])(body)
    flow.route(nodes["quick"], stop=END, on=nodes["join"])(lambda o, ctx: vidima.Choice("stop", because="enough"))
    flow.chain(START, nodes["begin"])
    flow.fork(nodes["begin"], to=[nodes["slow"], nodes["quick"]], join=nodes["join"])
    flow.chain(nodes["slow"], nodes["slower"], nodes["join"], END)
    thread = start(flow, parts=[])
    thread.claim(flow).perform().commit()
    slow, quick = thread.claim(flow), thread.claim(flow)
    quick.perform().commit()
    slow.perform().commit()
    work()
    assert (thread.status, thread.state["ratings"]) == ("completed", ["begin", "slow", "slower", "quick"])
    assert difference(thread, flow) is None


def test_errors_of_tools_and_rejected_replies_come_back_to_the_node_that_handled_them(difference):
    class Gone(LookupError):
        def __init__(self, code, *, place):
            super().__init__(f"{code} at {place}")

    flow, replies = Flow("handled", Order), iter(["no", "yes"])
    model = rater(lambda name, text: next(replies))

    @tool(version="1")
    def fetch() -> str:
        raise Gone(410, place="shelf")

    @flow.recorded(writes=[Order.receipt])
    def careful(o, ctx):
        if ctx.ask(RATE, {"part": 1, "price": 1}, model=model) == "no":
            raise BadReply("not that")
        try:
            return Order.receipt.set(ctx.call(fetch))
        except Gone as error:
            return Order.receipt.set(f"{error}, on attempt {ctx.attempt}")

    flow.chain(START, careful, END)
    thread = run(flow, parts=[])
    assert thread.state["receipt"] == "410 at shelf, on attempt 2"
    assert difference(thread, flow) is None


def test_a_probe_that_found_the_effect_is_not_asked_again(difference):
    flow, probed = Flow("probed", Order), []

    def probe(o, ctx):
        probed.append(ctx.key)
        return Order.receipt.set("found")

    @flow.non_idempotent(writes=[Order.receipt], probe=probe)
    def pay(o, ctx):
        raise TimeoutError

    @flow.pure()
    def after(o, ctx):
        return Patch()

    flow.chain(START, pay, after, END)
    thread = run(flow, parts=[])
    assert (difference(thread, flow), thread.status, len(probed)) == (None, "completed", 1)


def test_the_default_model_need_not_be_configured(difference):
    thread = run(orders(model=rater()).flow, parts=LARGE)
    assert difference(thread, orders(model=Model()).flow) is None


def test_a_shorter_expiry_today_does_not_undo_a_recorded_approval(difference):
    thread = run(orders(model=rater()).flow, parts=LARGE)
    pass_time(days=1)
    thread.decide()
    assert difference(thread, orders(model=rater(), expires_after=timedelta(seconds=1)).flow) is None


def test_a_workspace_is_replayed_in_a_copy(difference):
    flow, suffix = Flow("files", Order), ""

    @tool(version="1")
    def generate(folder: Path) -> None:
        (folder / "made.txt").write_text(str(random.random()))

    @flow.recorded(writes=[Order.receipt])
    def build(o, ctx):
        with Workspace(ctx) as workspace:
            ctx.call(generate, workspace.path)
            return Order.receipt.set(workspace.commit(f"Build{suffix}"))

    flow.chain(START, build, END)
    thread = run(flow, parts=[])
    files = sorted(Repository(thread.id).path.rglob("*"))
    assert (thread.status, difference(thread, flow)) == ("completed", None)
    suffix = " again"
    assert difference(thread, flow).node == "build"
    assert sorted(Repository(thread.id).path.rglob("*")) == files


def declining_tool():
    class Looked(vidima.State):
        found: vidima.Replace[int]

    @tool(version="1")
    def look() -> int:
        raise NotPerformed("no such order", retry=False)

    flow = Flow("declining", Looked)

    @flow.recorded(writes=[Looked.found])
    def ask(state, ctx):
        return Looked.found.set(ctx.call(look))

    flow.chain(START, ask, END)
    return flow


@pytest.mark.parametrize(
    "make", [declining_tool, lambda: around("idempotent", NotPerformed("no", retry=False)).flow], ids=["tool", "effect"]
)
def test_what_was_not_to_be_tried_again_replays_alike_and_passes_as_a_case(difference, make):
    thread = run(flow := make())
    assert difference(thread, flow) is None
    case = case_from(transcript_of(thread.id), flow.graph, name="case", usual_budget=flow.budget, correction=False)
    trial = try_case(flow, case, SpendingCap(10**9), live=False, prompts={})
    assert [check.name for check in BUILT_IN if check(trial)] == []
