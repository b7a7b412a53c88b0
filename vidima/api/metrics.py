"""Metrics for Prometheus. All are read from the database, so every web process gives the same figures."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime

from django.db.models import Count, Min, Q, Sum
from django.http import HttpRequest, HttpResponse
from ninja import Router
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from review.models import ReviewRequest
from vidima.api.auth import Bearer
from vidima.models import Message
from workflow.health import check_health
from workflow.machine.enums import Phase, Priority, Status
from workflow.models import Branch, Pause, Permit, Thread
from workflow.store import clock
from workflow.store.outages import OutageState, current_outages
from workflow.web.permissions import METADATA_AUDITOR, THREAD_READERS

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = Router(tags=["Monitoring"], auth=Bearer(*THREAD_READERS, METADATA_AUDITOR))
_AS_TEXT = {"responses": {200: {"content": {"text/plain": {"schema": {"type": "string"}}}}}}


@router.get("/metrics", summary="Read metrics", openapi_extra=_AS_TEXT)
def get_metrics(request: HttpRequest) -> HttpResponse:
    """In Prometheus's text format."""
    return HttpResponse(generate_latest(Gauges()), MEDIA_TYPE)


class Gauges(Collector):
    def collect(self) -> Iterator[GaugeMetricFamily]:
        for family in (_health, _threads, _queues, _limits, _providers, _requests, _webhooks):
            yield from family()


def _health() -> Iterator[GaugeMetricFamily]:
    up = _gauge("up", "1 if that part is known to work.", "part")
    processes = _gauge("processes", "Processes that are alive.", "part")
    for check in check_health():
        up.add_metric([check.name], check.is_up)
        if check.name in ("workers", "sweeper"):
            processes.add_metric([check.name], check.alive)
    return iter((up, processes))


def _threads() -> Iterator[GaugeMetricFamily]:
    threads = _gauge("threads", "Stored threads.", "flow", "status")
    cost = _gauge("cost_usd", "What the stored threads have cost, where the price is known.", "flow")
    unpriced = _gauge("unpriced_calls", "Calls of the stored threads whose cost is unknown.", "flow")
    rows = Thread.objects.values_list("flow", "status").annotate(Count("id"), Sum("cost_nanos"), Sum("unpriced_calls"))
    found = {(flow, status): (count, nanos, unknown) for flow, status, count, nanos, unknown in rows}
    for flow in sorted({flow for flow, _ in found}):
        # Zeros too, so that an alert on a status has a series to watch before the first such thread.
        figures = {status: found.get((flow, status), (0, 0, 0)) for status in Status}
        for status, (count, _, _) in figures.items():
            threads.add_metric([flow, status], count)
        _, nanos, unknown = (int(sum(column)) for column in zip(*figures.values(), strict=True))
        cost.add_metric([flow], math.nan if unknown and not nanos else nanos / 1e9)
        unpriced.add_metric([flow], unknown)
    return iter((threads, cost, unpriced))


def _queues() -> Iterator[GaugeMetricFamily]:
    steps = _gauge("steps_due", "Steps that are due and that no worker has taken.", "lane")
    wait = _gauge("oldest_step_due_seconds", "How long the first of them has waited.", "lane")
    due = Branch.objects.filter(phase=Phase.READY, due_at__lte=clock.now())
    for lane, priorities in (("single", Q(priority__gt=Priority.LOW)), ("batch", Q(priority=Priority.LOW))):
        in_lane = due.filter(priorities).exclude(thread__flow__in=Pause.objects.values("flow"))
        found = in_lane.aggregate(count=Count("*"), since=Min("due_at"))
        steps.add_metric([lane], found["count"])
        wait.add_metric([lane], _age(found["since"]))
    return iter((steps, wait))


def _limits() -> Iterator[GaugeMetricFamily]:
    waiters = _gauge("limit_waiters", "Steps and calls that are in a limit's line.", "limit")
    wait = _gauge("oldest_limit_waiter_seconds", "How long the first of them has waited.", "limit")
    lines = Permit.objects.filter(free_at=None).values_list("name")
    for name, count, since in lines.annotate(Count("ticket", distinct=True), Min("since")):
        waiters.add_metric([name], count)
        wait.add_metric([name], _age(datetime.fromtimestamp(since, UTC)))
    return iter((waiters, wait))


def _providers() -> Iterator[GaugeMetricFamily]:
    states = _gauge("provider_outage", "1 for the state of a model that is in an outage.", "model", "state")
    age = _gauge("provider_outage_seconds", "How long ago its outage began.", "model")
    for outage in current_outages():
        for state in OutageState:
            states.add_metric([outage.endpoint, state], state == outage.state)
        age.add_metric([outage.endpoint], _age(outage.since))
    return iter((states, age))


def _requests() -> Iterator[GaugeMetricFamily]:
    requests = _gauge("open_requests", "Requests that wait for a decision.", "role")
    wait = _gauge("oldest_open_request_seconds", "How long the first of them has waited.", "role")
    for role, count, since in (
        ReviewRequest.objects.waiting().values_list("role").annotate(Count("id"), Min("opened_at"))
    ):
        requests.add_metric([role], count)
        wait.add_metric([role], _age(since))
    return iter((requests, wait))


def _webhooks() -> Iterator[GaugeMetricFamily]:
    messages = _gauge("webhook_messages", "Messages in the delivery log.", "standing")
    counts = dict(Message.objects.values_list("standing").annotate(Count("id")))
    for standing in Message.Standing.values:
        messages.add_metric([standing], counts.get(standing, 0))
    yield messages


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"vidima_{name}", meaning, labels=labels)


def _age(since: datetime | None) -> float:
    return max((clock.now() - since).total_seconds(), 0) if since else 0
