"""Limits on nodes and models, through the real engine and database."""

import asyncio
from datetime import timedelta
from itertools import count
from types import SimpleNamespace

import pytest

import vidima
from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from tests.harness import ADA, Handle, pass_time, run, start, work
from vidima import (
    END,
    START,
    Agent,
    AgentState,
    Flow,
    FlowError,
    Input,
    Limit,
    Message,
    NotPerformed,
    Patch,
    Price,
    Prompt,
    Replace,
    StandIn,
    State,
    ToolCall,
    tool,
)
from vidima.api.metrics import Gauges
from vidima.testing import Scenario, check_recovery
from workflow import actions, broker, serializers
from workflow.config import config
from workflow.definition.limits import defined_limits
from workflow.errors import TimedOut
from workflow.models import Branch, Permit, ProcessHeartbeat
from workflow.runtime import registry
from workflow.store import clock, limits
from workflow.sweeper import LineRenewal

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("slow_clock")]

SECOND = timedelta(seconds=1)
ONE = Limit("one", at_once=1)
OTHER = Limit("other", at_once=1)
VENDOR = Limit("vendor", at_once=1, key=lambda bill: bill.vendor)
ASK = Prompt("ask", "{{ text }}", version="1")


class Bill(State):
    vendor: Input[str]


def paying(*shared, name="paying", kind="non_idempotent", body=lambda bill, ctx: None, **options):
    flow = Flow(name, Bill)

    @getattr(flow, kind)(limits=shared, **options)
    def pay(bill, ctx):
        body(bill, ctx)
        return Patch()

    flow.chain(START, pay, END)
    return flow


def holding(flow, vendor="acme"):
    """A worker that has claimed the node of a new thread."""
    thread = start(flow, vendor=vendor)
    while (worker := thread.claim(flow)).job.task == "limit_keys":
        worker.perform().commit()
    return worker


def statuses(*threads):
    work(skip_backoffs=False)
    return [thread.status for thread in threads]


def raising(error):
    def body(bill, ctx):
        raise error

    return body


def replays(thread, flow):
    verify_thread(thread.id)
    return replay(transcript_of(thread.id), flow).difference is None


def test_a_waiter_says_what_it_waits_for_and_spends_nothing():
    holder = holding(paying(ONE))
    waiter = run(paying(ONE, name="another"), vendor="globex")
    summary = serializers.summary(waiter.row)
    assert (summary["status"], summary["reason"], waiter.steps()) == ("running", "pay waits for the limit one.", [])
    [gauge] = [family for family in Gauges().collect() if family.name == "vidima_limit_waiters"]
    assert [(sample.labels, sample.value) for sample in gauge.samples] == [({"limit": "one"}, 1)]
    holder.perform().commit()
    assert (statuses(waiter), [step.attempt for step in waiter.steps()]) == (["completed"], [1])
    assert not Permit.objects.exists()


def test_a_freed_permit_wakes_one_waiter_by_priority_and_then_age(monkeypatch, django_capture_on_commit_callbacks):
    order, woken = [], []
    flow = paying(ONE, body=lambda bill, ctx: order.append(bill.vendor))
    holder = holding(flow, "holder")
    waiters = {}
    for vendor, priority in [("low", "low"), ("first", "normal"), ("second", "normal"), ("high", "high")]:
        waiters[vendor] = Handle(vidima.start(flow, {"vendor": vendor}, priority=priority))
        work()
    monkeypatch.setattr(broker, "wake", lambda thread_id, *_, **__: woken.append(thread_id))
    with django_capture_on_commit_callbacks(execute=True):
        holder.perform().commit()
    assert woken == [waiters["high"].id]
    newcomer = start(flow, vendor="newcomer")
    assert newcomer.claim(flow) is None
    work()
    assert order == ["holder", "high", "first", "second", "newcomer", "low"]


def test_a_rate_counts_an_attempt_until_per_after_its_end():
    flow = paying(Limit("erp", rate=2, per=60 * SECOND))
    slow = holding(flow)
    threads = [run(flow, vendor="acme") for _ in range(4)]
    assert statuses(*threads) == ["completed", "running", "running", "running"]
    pass_time(seconds=10)
    slow.perform().commit()
    pass_time(seconds=51)
    assert statuses(*threads) == ["completed", "completed", "running", "running"]
    pass_time(seconds=10)
    assert statuses(*threads) == ["completed", "completed", "completed", "running"]


def test_each_key_is_counted_apart_and_stored_as_a_hash():
    flow = paying(VENDOR)
    holder = holding(flow, "acme")
    same, other = run(flow, vendor="acme"), run(flow, vendor="globex")
    assert statuses(same, other) == ["running", "completed"]
    stored = [*Permit.objects.values(), *Branch.objects.values(), same.row.reason, [e.data for e in same.events()]]
    assert "acme" not in str(stored)
    holder.perform().commit()
    assert statuses(same) == ["completed"]
    assert replays(same, flow)


@pytest.mark.parametrize(("key", "message"), [(lambda bill: 1 / 0, "division by zero"), (lambda bill: {}, "is a dict")])
def test_a_node_whose_key_fails_does_not_run(key, message):
    flow = paying(Limit("vendor", at_once=1, key=key), body=lambda *_: pytest.fail("it ran"))
    thread = run(flow, vendor="acme")
    assert (thread.status, thread.steps()) == ("failed", [])
    assert "pay did not run, because the key of its limit" in thread.reason and message in thread.reason
    assert replays(thread, flow)


def test_limits_are_taken_together_or_not_at_all():
    one, other = paying(ONE, name="one"), paying(OTHER, name="other")
    holder = holding(other)
    both = [run(paying(ONE, OTHER, name="a"), vendor=""), run(paying(OTHER, ONE, name="b"), vendor="")]
    assert statuses(run(one, vendor=""), *both) == ["completed", "running", "running"]
    holder.perform().commit()
    assert statuses(*both) == ["completed", "completed"]


def test_an_overdue_waiter_is_not_passed_for_ever(monkeypatch):
    monkeypatch.setattr(limits, "OVERDUE_SECONDS", 1)
    one, other = paying(ONE, name="one"), paying(OTHER, name="other")
    holder = holding(other)
    both = run(paying(ONE, OTHER), vendor="")
    pass_time(seconds=2)
    later = run(one, vendor="")
    assert later.status == "running"
    holder.perform().commit()
    assert statuses(both, later) == ["completed", "completed"]
    assert both.finished_at <= later.finished_at


@pytest.mark.parametrize("ending", ["killed", "unknown", "cancelled"])
def test_a_permit_lasts_for_the_lease_where_its_work_may_go_on(ending):
    holder = holding(
        paying(ONE, kind="recorded" if ending == "cancelled" else "non_idempotent", body=raising(OSError()))
    )
    waiter = run(paying(ONE, name="another"), vendor="")
    if ending == "unknown":
        holder.perform().commit()
    elif ending == "cancelled":
        actions.cancel_thread(holder.job.thread_id, by=ADA, reason="not needed")
    pass_time(seconds=config().lease_seconds - 2)
    assert statuses(waiter) == ["running"]
    pass_time(seconds=3)
    assert statuses(waiter) == ["completed"]


def test_a_permit_is_kept_while_its_code_runs_and_freed_when_it_reports():
    holder = holding(paying(ONE, kind="recorded"))
    waiter = run(paying(ONE, name="another"), vendor="")
    actions.cancel_thread(holder.job.thread_id, by=ADA, reason="not needed")
    for _ in range(3):
        pass_time(seconds=config().lease_seconds / 2)
        limits.renew(holder=holder.job.holder)
    assert statuses(waiter) == ["running"]
    holder.perform().commit()
    assert statuses(waiter) == ["completed"]


def test_cancelled_and_paused_waiters_hold_up_nobody():
    flow, paused_flow = paying(ONE), paying(ONE, name="paused")
    holder = holding(flow)
    cancelled, paused, last = run(flow, vendor=""), run(paused_flow, vendor=""), run(flow, vendor="")
    actions.cancel_thread(cancelled.id, by=ADA, reason="not needed")
    actions.pause_flow("paused", by=ADA, reason="a deploy")
    holder.perform().commit()
    assert limits.has_stranded()
    pass_time(seconds=0)
    assert statuses(cancelled, paused, last) == ["cancelled", "running", "completed"]
    actions.resume_flow("paused", by=ADA, reason="deployed")
    assert statuses(paused) == ["completed"]
    assert not Permit.objects.exists()


def test_the_items_of_a_map_share_a_limit():
    class Bills(State):
        vendors: Input[list[str]]

    flow = Flow("mapped", Bills)

    @flow.non_idempotent(limits=[Limit("erp", rate=2, per=60 * SECOND)])
    def pay(bills, ctx):
        return Patch()

    flow.map(START, over=Bills.vendors, to=pay, join=END)
    flow.chain(pay, END)
    thread = run(flow, vendors=list("abcde"))
    for paid in (2, 4, 5):
        assert len(thread.steps("pay")) == paid
        pass_time(seconds=61)
        work()
    assert thread.status == "completed"


def test_a_probe_waits_for_the_limits_of_its_effect():
    asked = []
    flow = paying(Limit("erp", rate=1, per=60 * SECOND), body=raising(OSError()), probe=lambda *_: asked.append(1))
    thread = run(flow, vendor="")
    assert not asked
    pass_time(seconds=61 + config().lease_seconds)
    assert (statuses(thread), asked) == (["waiting_for_reconciliation"], [1])


def test_of_two_definitions_in_use_the_smaller_applies():
    strict, loose = paying(ONE, name="strict"), paying(Limit("one", at_once=5), name="loose")
    holder = holding(strict)
    waiter = run(loose, vendor="")
    assert waiter.status == "running"
    holder.perform().commit()
    work()
    holding(loose)
    assert statuses(waiter, run(strict, vendor="")) == ["completed", "running"]


def test_two_definitions_that_are_loaded_together_are_refused(tmp_path):
    source = tmp_path / "flows.py"
    source.write_text(
        f"from {__name__} import Limit, paying\n"
        "a, b = paying(Limit('erp', at_once=1), name='a'), paying(Limit('erp', at_once=2), name='b')"
    )
    flows, problems = registry._configured((str(source),))
    assert "erp is 1 at once for pay of a version 1, and 2 at once for pay of b" in problems[str(source)]
    assert list(flows) == [("a", 1)]


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: Limit("a/b", at_once=1), "not a name"),
        (lambda: Limit("erp"), "needs `rate` and `per`, or `at_once`"),
        (lambda: Limit("erp", rate=5), "together"),
        (lambda: Limit("erp", rate=0.5, per=SECOND), "whole number"),
        (lambda: Limit("erp", rate=5, per=1), "positive timedelta"),
        (lambda: Limit("erp", at_once=1, key="vendor"), "function of the state"),
        (lambda: paying("erp"), "list of vidima.Limit"),
        (lambda: paying(ONE, Limit("one", at_once=2)), "Define it once"),
        (lambda: paying(VENDOR, Limit("vendor", at_once=1, key=id)), "two limits with one name"),
    ],
)
def test_a_mistake_in_a_limit_is_named(declare, message):
    with pytest.raises(FlowError, match=message):
        declare()


def test_limits_need_no_new_version():
    assert paying().graph.fingerprint == paying(ONE, VENDOR).graph.fingerprint


def test_a_node_without_limits_never_reads_their_table(django_assert_max_num_queries):
    with django_assert_max_num_queries(1000) as made:
        assert run(paying(), vendor="").status == "completed"
    assert not [query for query in made if "permit" in query["sql"] or "advisory" in query["sql"]]


def model_with(*shared):
    case = SimpleNamespace(asked=[])

    def respond(name, text):
        case.asked.append(text)
        return text

    case.model = StandIn("echo", respond, price=Price(input="1", output="1"), limits=shared)
    case.ask = lambda ctx, text: ctx.ask(ASK, {"text": text}, model=case.model)
    return case


@pytest.mark.parametrize(
    "style", ["in turn", "swallowing", pytest.param("at once", marks=pytest.mark.django_db(transaction=True))]
)
def test_a_node_that_meets_its_models_limit_waits_and_pays_once(style):
    case, attempts = model_with(Limit("llm", rate=1, per=60 * SECOND, key=lambda bill: bill.vendor)), set()

    async def together(ctx):
        asks = (ctx.ask_async(ASK, {"text": text}, model=case.model) for text in "abc")
        await asyncio.gather(*asks, return_exceptions=True)

    def body(bill, ctx):
        attempts.add(ctx.attempt)
        if style == "at once":
            asyncio.run(together(ctx))
        for text in "" if style == "at once" else "abc":
            try:
                case.ask(ctx, text)
            except BaseException:
                if style != "swallowing":
                    raise

    flow = paying(kind="recorded", body=body, attempts=1)
    thread = run(flow, vendor="acme")
    for made in (1, 2):
        assert (thread.status, thread.reason, len(case.asked)) == ("running", "pay waits for the limit llm.", made)
        pass_time(seconds=61)
        work()
    assert (thread.status, thread.path, sorted(case.asked), attempts) == ("completed", ["pay"], ["a", "b", "c"], {1})
    assert [step.status for step in thread.steps()] == ["deferred", "deferred", "completed"]
    assert replays(thread, flow)


@pytest.mark.parametrize(("kind", "paid"), [("non_idempotent", 2), ("idempotent", 2), ("recorded", 3)])
def test_a_node_that_could_not_reuse_its_calls_waits_in_place(monkeypatch, kind, paid):
    case, numbers = model_with(Limit("llm", rate=1, per=SECOND)), count()
    monkeypatch.setattr("workflow.runtime.recorder.time", SimpleNamespace(sleep=lambda _: pass_time(seconds=2)))
    thread = run(paying(kind=kind, body=lambda _, ctx: [case.ask(ctx, next(numbers)) for _ in range(2)]), vendor="")
    pass_time(seconds=2)
    assert (statuses(thread), len(case.asked)) == (["completed"], paid)


def test_a_limit_on_both_a_node_and_its_model_is_refused():
    case = model_with(ONE)
    thread = run(paying(ONE, kind="recorded", body=lambda _, ctx: case.ask(ctx, "a")), vendor="")
    assert thread.status == "failed" and "is on both pay and its model" in thread.reason


def test_retry_in_keeps_the_key_and_the_approval_and_frees_the_permit():
    flow, tries = Flow("approved", Bill), []
    review = flow.gate("review", subject=Bill.vendor)

    @flow.non_idempotent(approval=review, limits=[ONE])
    def pay(bill, ctx, approved):
        tries.append((ctx.attempt, ctx.key, approved.value))
        if ctx.attempt < 3:
            raise NotPerformed("throttled", retry_in=2 * SECOND)
        return Patch()

    flow.chain(START, review)
    flow.outcomes(review, approved=pay, rejected=END)
    flow.chain(pay, END)
    thread = run(flow, vendor="acme")
    thread.answer("approved")
    assert (statuses(thread), Permit.objects.count()) == (["running"], 0)
    work()
    assert (thread.status, tries) == ("completed", [(attempt, tries[0][1], "acme") for attempt in (1, 2, 3)])
    assert replays(thread, flow)


def test_the_test_kit_crashes_a_limited_and_throttled_effect_everywhere():
    paid = []

    def body(bill, ctx):
        if ctx.attempt == 1:
            raise NotPerformed("throttled", retry_in=SECOND)
        paid.append(ctx.key)

    scenario = Scenario({"vendor": "acme"}, count=lambda: {"paid": len(paid)}, effects={"paid": 1})
    assert check_recovery(paying(VENDOR, body=body), scenario).outcomes["waits for reconciliation"]


def test_an_agents_tool_waits_for_its_limit_and_is_tried_again():
    class Task(AgentState):
        answer: Replace[str]

    class Asking(StandIn):
        def answer(self, conversation):
            calls = () if tries else (ToolCall(tool="transfer", arguments={}),)
            return Message(role="assistant", text="Done.", tool_calls=calls)

    @tool(version="1")
    def transfer() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise NotPerformed("throttled", retry_in=SECOND)
        return "sent"

    flow, tries = Flow("clerk", Task), []
    model = Asking("asking", price=Price(input="1", output="1"), limits=[OTHER])
    agent = Agent(flow, "clerk", ASK, values=lambda _: {"text": "Pay."}, answer=Task.answer, model=model)
    agent.non_idempotent(transfer, limits=[ONE])
    flow.chain(START, agent.start)
    agent.then(END)
    model_holder, tool_holder = holding(paying(OTHER, name="other")), holding(paying(ONE))
    thread = run(flow)
    for holder, limit in ((model_holder, "other"), (tool_holder, "one")):
        assert thread.reason.endswith(f"waits for the limit {limit}.")
        holder.perform().commit()
        work()
    assert (thread.status, tries) == ("completed", [1, 1])
    assert replays(thread, flow)


def test_a_tools_retry_in_does_not_repeat_an_earlier_tool():
    sent = []

    @tool(version="1")
    def transfer(account: str) -> str:
        if sent:
            raise NotPerformed("throttled", retry_in=SECOND)
        sent.append(account)
        return "sent"

    thread = run(paying(body=lambda _, ctx: [ctx.call(transfer, account) for account in "ab"]), vendor="")
    assert (thread.status, len(thread.steps())) == ("failed", 1)


def test_a_key_whose_worker_is_lost_three_times_fails_its_thread_until_it_is_retried():
    paid = []
    flow = paying(VENDOR, body=lambda bill, ctx: paid.append(bill.vendor))
    thread = start(flow, vendor="acme")
    for _ in range(3):
        assert (thread.status, thread.claim(flow).job.task) == ("running", "limit_keys")
        pass_time(seconds=config().lease_seconds + 1)
    assert (thread.status, paid) == ("failed", [])
    actions.retry_thread(thread.id, by=ADA, reason="the machine is repaired")
    assert (statuses(thread), paid) == (["completed"], ["acme"])


@pytest.mark.parametrize("on", ["node", "model"])
@pytest.mark.parametrize("rate", [100, None])
def test_a_deploy_that_raises_or_removes_a_limit_releases_its_waiters(on, rate):
    def deploy(rate):
        defined_limits.difference_update([each for each in defined_limits if each.name == "erp"])
        shared = [Limit("erp", rate=rate, per=60 * SECOND)] if rate else []
        case = model_with(*shared)
        registry.forget_added_flows()
        flow = paying(*shared) if on == "node" else paying(kind="recorded", body=lambda _, ctx: case.ask(ctx, "a"))
        registry.add_flow(flow)
        return flow

    renewal, flow = LineRenewal(), deploy(1)
    renewal.tick()
    threads = [run(flow, vendor="") for _ in range(3)]
    deploy(rate)
    renewal.tick()
    assert statuses(*threads) == ["completed", "running", "running"]
    ProcessHeartbeat.objects.create(role="worker", process="new", reaches_broker=True, seen_at=clock.now())
    renewal.tick()
    work()
    pass_time(seconds=61 if rate else 0)  # until the use under the old rate no longer counts
    assert statuses(*threads) == ["completed"] * 3
    assert not Permit.objects.filter(status__in=["waiting", "offered"]).exists()


def test_waiters_that_ask_again_keep_their_order():
    order = []
    flow = paying(ONE, body=lambda bill, ctx: order.append(bill.vendor))
    holder = holding(flow, "holder")
    threads = [run(flow, vendor=vendor) for vendor in "abc"]
    LineRenewal().tick()
    holder.perform().commit()
    threads.append(start(flow, vendor="d"))
    assert threads[-1].claim(flow) is None
    assert (statuses(*threads), order) == (["completed"] * 4, ["holder", *"abcd"])


def test_a_node_that_waits_for_an_unchanged_limit_of_its_model_does_not_run_again():
    case = model_with(ONE)
    holding(paying(ONE, name="holder"))
    thread = run(paying(kind="recorded", body=lambda _, ctx: case.ask(ctx, "a")), vendor="")
    LineRenewal().tick()
    assert (statuses(thread), [step.status for step in thread.steps()]) == (["running"], ["deferred"])


def test_a_call_whose_attempt_timed_out_leaves_the_line(monkeypatch):
    def time_out(_):
        raise TimedOut

    case, holder = model_with(ONE), holding(paying(ONE, name="holder"))
    monkeypatch.setattr("workflow.runtime.recorder.time", SimpleNamespace(sleep=time_out))
    flow = paying(kind="idempotent", body=lambda _, ctx: case.ask(ctx, "a"))
    thread = start(flow, vendor="")
    thread.claim(flow).perform().commit()
    holder.perform().commit()
    pass_time(seconds=10)
    assert (statuses(thread), case.asked) == (["completed"], ["a"])


def test_no_room_is_kept_from_a_call_whose_node_holds_what_the_first_in_line_waits_for(monkeypatch, configure):
    def wait(_):
        assert not waited, "Each waits for the other."
        waited.append(True)
        pass_time(seconds=limits.OVERDUE_SECONDS + 1)
        work()
        holder.perform().commit()

    configure(lease_seconds=1000)
    case, holder, waited = model_with(ONE), holding(paying(ONE, name="holder")), []
    reader = run(paying(OTHER, name="reader", kind="recorded", body=lambda _, ctx: case.ask(ctx, "read")), vendor="")
    flow = paying(OTHER, body=lambda _, ctx: case.ask(ctx, "pay"))
    effect = start(flow, vendor="")
    monkeypatch.setattr("workflow.runtime.recorder.time", SimpleNamespace(sleep=wait))
    effect.claim(flow).perform().commit()
    assert (statuses(effect, reader), case.asked) == (["completed"] * 2, ["pay", "read"])
