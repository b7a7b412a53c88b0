"""A provider that is busy or unreachable is paused for all threads, and none of them spends an attempt."""

import asyncio
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from itertools import count, pairwise
from pathlib import Path

import pytest
from prometheus_client import generate_latest

from audit.evals.cases import case_from
from audit.evals.trials import SpendingCap, try_case
from audit.replay import replay, transcript_of
from tests.harness import ADA, pass_time, run, start, work
from tests.servers import free_port, wait_until
from tests.workflow.calls.flows import SAY, Result, ask, flow_of, statuses
from tests.workflow.calls.server import KEY, MODELS, Refuse
from vidima import END, START, Budget, Flow, Model, Price, TryLater
from vidima.api.metrics import Gauges
from vidima.doctor import examine
from workflow.actions import cancel_thread
from workflow.calls.endpoints import endpoint_of
from workflow.machine.reasons import Code
from workflow.models import Branch, Call, Outage, Step
from workflow.store import clock, outages
from workflow.store.outages import DatabaseOutages, current_outages

pytestmark = [pytest.mark.django_db, pytest.mark.usefixtures("slow_clock")]

PRICE = Price(input="1", output="1")
FIRST, SECOND = Model(MODELS["openai"]), Model(MODELS["anthropic"])


@pytest.fixture
def operator(person, client_of):
    return client_of(person("otto", "operator"))


def asking(model=(), **options):
    return flow_of(lambda ctx: ctx.ask(SAY, {"what": "hi"}, model=model), **options)


def down_for(server, seconds):
    """Until `work` has skipped that much time."""
    server.will(lambda _: Refuse(503) if clock.shift < timedelta(seconds=seconds) else "Up.")


def first_is_busy(request):
    return Refuse(503) if "chat/completions" in request.path else "From the second."


def seconds_to_wait():
    return (Branch.objects.get().due_at - clock.now()).total_seconds()


def replays_alike(thread, flow):
    return replay(transcript_of(thread.id), flow).difference is None


def test_threads_live_through_an_outage_with_a_few_probes(server):
    flow = flow_of(lambda ctx: [ctx.ask(SAY, {"what": "hi"}), ctx.attempt], attempts=1)
    threads = [start(flow) for _ in range(8)]
    down_for(server, 45)
    work()
    assert [thread.state["value"] for thread in threads] == [["Up.", 1]] * 8
    assert len(server.seen) - 8 <= 10
    assert Step.objects.count() <= 8 + 8 + 10  # a thread that finds the model still paused makes no step
    assert {call.cost_nanos for call in Call.objects.filter(status="failed")} == {0}
    assert [replay(transcript_of(thread.id), flow).difference for thread in threads] == [None] * 8


def test_a_waiting_thread_is_running_and_says_what_it_waits_for(server, operator):
    server.will(Refuse(529, headers={"Retry-After": "60"}))
    flow = asking(SECOND)
    refused, unsent = start(flow), start(flow)
    work(skip_backoffs=False)
    name = f"{MODELS['anthropic']} at 127.0.0.1:{server.server_port}"
    for thread in (refused, unsent):
        assert (thread.status, thread.reason) == ("running", f"work waits for {name}, which is busy or unreachable.")
        assert name in operator.get(f"/threads/{thread.id}/").text
        assert replays_alike(thread, flow)
    assert (len(server.seen), set(Branch.objects.values_list("phase", "worker"))) == (1, {("ready", "")})
    cancel_thread(unsent.id, by=ADA, reason="No longer needed.")
    assert (unsent.status, replays_alike(unsent, flow)) == ("cancelled", True)


def test_operators_see_the_pause_the_recovery_and_the_end(server, operator):
    def seen():
        findings = [(each.level, each.text) for each in examine() if each.part == "providers"]
        metrics = generate_latest(Gauges()).decode().splitlines()
        states = [line for line in metrics if line.startswith("vidima_provider_outage{") and line.endswith(" 1.0")]
        return findings, "".join(states), operator.get("/").text

    server.will(Refuse(503), "Up.")
    start(asking())
    work(skip_backoffs=False)
    [(level, text)], metric, page = seen()
    assert (level, 'state="paused"' in metric) == ("warning", True)
    assert all("are paused" in each and "HTTP 503" in each for each in (text, page))
    work()
    _, metric, page = seen()
    assert ('state="recovering"' in metric, "answers again" in page) == (True, True)
    pass_time(seconds=30)
    findings, metric, page = seen()
    assert (findings, metric, "provider-1" in page) == ([], "", False)


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("provider", "refusal"),
    [
        ("openai", lambda: Refuse(429, headers={"retry-after-ms": "90000", "Retry-After": "1"})),
        ("openai", lambda: Refuse(429, headers={"Retry-After": "89.5"})),
        ("anthropic", lambda: Refuse(529, "Overloaded", {"Retry-After": "90"}, "overloaded_error")),
        ("anthropic", lambda: Refuse(503, headers={"Retry-After": _http_date(90)})),
        ("google", lambda: Refuse(429, code="RESOURCE_EXHAUSTED", details=[_google("RetryInfo", retryDelay="90s")])),
    ],
)
def test_each_way_to_ask_for_a_wait_is_honoured(server, provider, refusal):
    server.will(lambda _: refusal())
    thread = start(asking(Model(MODELS[provider])))
    work(skip_backoffs=False)
    assert (thread.cause, len(server.seen)) == ("deferred", 1)
    assert 70 < seconds_to_wait() <= 91


def _http_date(seconds):
    return format_datetime(datetime.now(UTC) + timedelta(seconds=seconds), usegmt=True)


def _google(kind, **members):
    return {"@type": f"type.googleapis.com/google.rpc.{kind}", **members}


DAILY_QUOTA = _google("QuotaFailure", violations=[{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}])
SPEND_LIMIT = {"error_code": "enforced_spend_limit_reached"}


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("provider", "refusal", "advice"),
    [
        ("openai", Refuse(429, code="insufficient_quota"), "billing"),
        ("openai", Refuse(429, "Request too large for gpt-4o-mini", code="rate_limit_exceeded"), "shorten it"),
        ("anthropic", Refuse(429, code="rate_limit_error", details=SPEND_LIMIT), "billing"),
        ("google", Refuse(429, code="RESOURCE_EXHAUSTED", details=[DAILY_QUOTA]), "billing"),
        ("google", Refuse(429, "Quota exceeded, limit: 0, model: m", code="RESOURCE_EXHAUSTED"), "raise that limit"),
    ],
)
def test_a_429_that_waiting_cannot_fix_fails_at_once_and_pauses_nothing(server, provider, refusal, advice):
    server.will(refusal)
    thread = run(flow := asking(Model(MODELS[provider])))
    assert (thread.status, len(server.seen), Outage.objects.count()) == ("failed", 1, 0)
    assert advice in thread.reason
    assert replays_alike(thread, flow)


def test_past_the_ceiling_attempts_are_spent(server, configure):
    configure(max_outage_seconds=20)
    unreachable = Model("small", base_url=f"http://127.0.0.1:{free_port()}/v1", price=PRICE)
    thread = run(flow := asking(unreachable))
    steps = thread.steps()
    assert [(step.status, step.attempt) for step in steps[-4:]] == [
        ("deferred", 1),
        *(("failed", n) for n in (1, 2, 3)),
    ]
    assert timedelta(seconds=20) <= steps[-3].finished_at - steps[0].started_at
    assert (thread.status, thread.cost_nanos, "could not be reached" in thread.reason) == ("failed", 0, True)
    assert [each.state for each in current_outages()] == ["past_ceiling"]
    assert statuses(ask(unreachable)) == ["failed"] * 3
    assert replays_alike(thread, flow)


def test_a_ceiling_of_zero_turns_pauses_off(server, configure):
    configure(max_outage_seconds=0)
    server.will(Refuse(503))
    assert [step.status for step in ask().steps()] == ["failed"] * 3
    assert current_outages() == []


def test_a_request_that_is_always_refused_while_others_are_answered_ends(server, configure):
    configure(max_outage_seconds=20)
    server.will(Refuse(503))
    thread = start(asking())
    for _ in range(20):
        work(skip_backoffs=False)
        DatabaseOutages().answered(endpoint_of(Model()), took=0)
        pass_time(seconds=16)
    assert thread.status == "failed"


def test_deferred_steps_do_not_count_towards_the_step_limit(server, configure):
    configure(max_steps=3)
    flow = Flow("three-calls", Result)

    def node(name):
        def work(state, ctx):
            return Result.value.set(ctx.ask(SAY, {"what": name}))

        work.__name__ = name
        return flow.recorded(writes=[Result.value])(work)

    flow.chain(START, *map(node, "abc"), END)
    server.will(Refuse(503), Refuse(503), "a", Refuse(503), "b", "c")
    thread = run(flow)
    assert (thread.status, thread.step_count, thread.path) == ("completed", 6, ["a", "b", "c"])
    assert replays_alike(thread, flow)


def test_calls_before_the_pause_are_reused_and_a_case_holds_no_refusal(server):
    server.will("one", Refuse(429), "two")
    flow = flow_of(lambda ctx: [ctx.ask(SAY, {"what": n}) for n in (1, 2)])
    thread = run(flow)
    assert (thread.state["value"], statuses(thread)) == (["one", "two"], ["completed", "failed", "reused", "completed"])
    assert replays_alike(thread, flow)
    assert evaluated(thread, flow) == ["one", "two"]


def test_a_node_that_pays_again_each_time_it_starts_spends_its_attempts(server):
    server.will(first_is_busy)
    numbers = count()
    thread = run(flow_of(lambda ctx: [ctx.ask(SAY, {"what": next(numbers)}, model=each) for each in (SECOND, FIRST)]))
    assert [step.status for step in thread.steps()] == ["deferred", "failed", "failed", "failed"]


def evaluated(thread, flow):
    case = case_from(transcript_of(thread.id), flow.graph, name="case", usual_budget=None, correction=False)
    assert not any(call.error for call in case.calls)
    return try_case(flow, case, SpendingCap(0), live=False, prompts={}).values["value"]


def test_concurrent_calls_of_one_node_wait_together(server, transactional_db):
    flow = Flow("together", Result)

    @flow.recorded(writes=[Result.value], attempts=1)
    async def both(state, ctx):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(ctx.ask_async(SAY, {"what": n})) for n in range(6)]
        return Result.value.set([task.result() for task in tasks])

    flow.chain(START, both, END)
    down_for(server, 5)
    assert run(flow).state["value"] == ["Up."] * 6


def test_a_list_goes_on_to_its_next_model(server):
    server.will(first_is_busy)
    flow = asking([FIRST, SECOND])
    refused, unsent = run(flow), run(flow)
    for thread in (refused, unsent):
        assert (thread.state["value"], len(thread.steps())) == ("From the second.", 1)
        assert thread.moves[-1].because == f"Asked {SECOND.name}: {FIRST.name} was busy or unreachable."
        assert replays_alike(thread, flow)
        assert evaluated(thread, flow) == "From the second."
    assert [call.reason for call in unsent.calls()] == ["was not sent, because its model is paused", "replaces call 1"]
    assert len(server.seen) == 3


def test_each_model_of_a_list_gets_the_items_of_an_iterator(server):
    server.will(first_is_busy)
    run(flow_of(lambda ctx: ctx.ask(SAY, {"what": map(str.upper, ["ada", "ben"])}, model=[FIRST, SECOND])))
    assert ["BEN" in request.text for request in server.seen] == [True, True]


def test_a_list_waits_for_whichever_model_is_back_first(server):
    server.will(Refuse(503, headers={"Retry-After": "600"}), Refuse(503, headers={"Retry-After": "30"}), "Back.")
    thread = ask([FIRST, SECOND])
    assert (thread.calls()[-1].model, thread.state["value"]) == (SECOND.name, "Back.")
    assert (len(server.seen), clock.shift < timedelta(seconds=60)) == (3, True)


def test_a_fallback_that_is_over_budget_is_not_a_reason_to_fail(server):
    server.will(Refuse(503), "Back.")
    expensive = Model(MODELS["anthropic"], price=Price(input="9000", output="9000"))
    thread = ask([FIRST, expensive], budget=Budget(usd="0.01"))
    assert (thread.state["value"], {call.model for call in thread.calls()}) == ("Back.", {FIRST.name})


def test_a_node_that_catches_the_error_does_not_wait(server):
    def or_default(ctx):
        try:
            return ctx.ask(SAY, {"what": "hi"})
        except TryLater:
            return "default"

    server.will(Refuse(503, headers={"Retry-After": "60"}))
    flow = flow_of(or_default)
    for thread in (run(flow), run(flow)):
        assert (thread.state["value"], replays_alike(thread, flow)) == ("default", True)
    assert len(server.seen) == 1


def test_a_non_idempotent_node_is_never_run_again_and_its_call_is_sent_during_a_pause(server):
    entered = []
    flow = flow_of(lambda ctx: entered.append(1) or ctx.ask(SAY, {"what": "hi"}), kind="non_idempotent")
    server.will(Refuse(503, headers={"Retry-After": "60"}), "Up.")
    refused, answered = run(flow), run(flow)
    assert (refused.status, answered.status, len(entered)) == ("waiting_for_reconciliation", "completed", 2)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_an_idempotent_node_waits_with_its_key_and_may_have_had_its_effect(server, is_cancelled):
    keys = []
    flow = flow_of(lambda ctx: keys.append(ctx.key) or ctx.ask(SAY, {"what": "hi"}), kind="idempotent", attempts=1)
    server.will(Refuse(503, headers={"Retry-After": "60"}), "Up.")
    thread = start(flow)
    work(skip_backoffs=False)
    if is_cancelled:
        cancel_thread(thread.id, by=ADA, reason="No longer needed.")
    work()
    assert (thread.status, len(keys)) == (("waiting_for_reconciliation", 1) if is_cancelled else ("completed", 2))
    assert (len(set(keys)), replays_alike(thread, flow)) == (1, True)


def test_calls_return_gradually_and_a_lost_probe_is_replaced():
    shared = DatabaseOutages()

    def admitted():
        return sum(shared.admit("m") for _ in range(20))

    shared.refused("m", Code.HTTP_STATUS(503), retry_after=600)
    assert (admitted(), shared.admit("another")) == (0, True)
    pass_time(seconds=600)
    assert admitted() == 2
    pass_time(seconds=16)
    rounds = [admitted()]
    for _ in range(3):
        for _ in range(rounds[-1]):
            shared.answered("m", took=0)
        rounds.append(admitted())
    assert rounds == [2, 4, 8, 16]


def test_waiting_branches_are_released_one_at_a_time_and_look_again_in_turn(configure):
    configure(backoff_seconds=600)
    shared = DatabaseOutages()
    shared.refused("m", Code.HTTP_STATUS(503), retry_after=0)
    pass_time(seconds=16)
    released, *turns = [shared.next_turn(["m"]) for _ in range(5)]
    assert released is None
    assert all(later.at - earlier.at >= timedelta(milliseconds=20) for earlier, later in pairwise(turns))


def test_calls_to_a_healthy_provider_share_one_query(monkeypatch, django_assert_num_queries):
    monkeypatch.setattr(outages, "REREAD_SECONDS", 3600)
    monkeypatch.setattr(outages, "_read_at", float("-inf"))
    shared = DatabaseOutages()
    assert shared.admit("healthy")
    with django_assert_num_queries(0):
        assert shared.admit("healthy")
        shared.answered("healthy", took=0)


@pytest.mark.parametrize(
    ("url", "where"),
    [
        (f"https://me:{KEY}@Models.test:8443/{KEY}/v1?key={KEY}", " at models.test:8443"),
        (f"https://{KEY}@models.test#{KEY}", " at models.test"),
        (f"https://me:p@ss@[::1]:80/{KEY}", " at [::1]:80"),
        (f"https://me:{KEY}/rest@models.test", ""),
    ],
)
def test_the_name_of_an_endpoint_holds_no_secret(monkeypatch, url, where):
    monkeypatch.setenv("TEAM_KEY", KEY)
    assert endpoint_of(Model("small", base_url=url, key_variable="TEAM_KEY")) == f"small{where} with TEAM_KEY"


def test_real_workers_share_a_pause(installation, server):
    """Eight threads on two workers meet an outage that lasts until each waits. `benchmarks.outage` is the full size."""
    installation.use_flows(Path(__file__).with_name("one_call.py"))
    installation.environment |= server.environment | {"VIDIMA_BACKOFF_SECONDS": "1"}
    installation.migrate()
    server.will(Refuse(503))
    for command in (("worker", "--workers", 1), ("worker", "--workers", 1), ("sweeper",)):
        installation.spawn(*command)
    installation.run_python("import vidima\nfor _ in range(8): vidima.start('one-call', {})")
    waiting = "SELECT DISTINCT thread_id FROM vidima_workflow_step WHERE status = 'deferred'"
    wait_until(lambda: len(installation.query(waiting)) == 8, "every thread to wait")
    server.will("Up.")
    installation.wait_until_settled()
    assert installation.query("SELECT DISTINCT status FROM vidima_workflow_thread") == [("completed",)]
    assert installation.query("""SELECT 1 FROM vidima_workflow_call WHERE reason LIKE '%"model_paused"%'""")
    installation.run("verify")
