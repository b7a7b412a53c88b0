"""The dashboard and the failure pages: thread lists, today's figures, stuck threads, and failures grouped by cause."""

import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from django.contrib import messages
from django.core.cache.backends.locmem import LocMemCache
from django.core.exceptions import PermissionDenied
from django.db.models import (
    Case,
    Count,
    Max,
    Min,
    OuterRef,
    Q,
    QuerySet,
    Subquery,
    Sum,
    TextField,
    Value,
    When,
    prefetch_related_objects,
)
from django.db.models.functions import Cast, Coalesce, Substr
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_http_methods, require_safe
from pydantic_core import from_json

from workflow.batches.actions import CANCEL, RETRY, SECONDS_IN_REQUEST, create_bulk_action, run_bulk_action
from workflow.batches.results import Progress, progress_of
from workflow.definition.stored_json import FILE, TAG
from workflow.errors import Refused
from workflow.health import check_health
from workflow.machine.enums import LIVE, Actor, Cause, Phase, Priority, Status, StepStatus, one_line
from workflow.machine.reasons import read
from workflow.machine.wording import sentence
from workflow.models import Batch, Branch, BulkAction, Call, Definition, Pause, StoredStep, Thread
from workflow.money import from_nanos
from workflow.schedules import declared_schedules
from workflow.signing.canonical import sha256
from workflow.store import blobs, clock
from workflow.store.outages import current_outages
from workflow.teams import current_scope
from workflow.text import count_of
from workflow.web import registry
from workflow.web.http import page_or_part, typed_text
from workflow.web.pagination import paginate
from workflow.web.permissions import OPERATOR, THREAD_READERS, has_role, has_role_anywhere, open_content, requires

_FAILURE_CAUSES = {
    Cause.FAIL: "led to FAIL, as the flow is written",
    Cause.ROUTE: "could not choose its next edge",
    Cause.VISITS: "was visited too often",
    Cause.BUDGET: "ran out of budget",
    Cause.STEPS: "reached the limit of steps",
    Cause.UNVERIFIED: "found a record that does not verify",
    Cause.EXPIRED: "expired with no decision",
    Cause.GAVE_UP: "was given up by an admin",
}
_FAILURE_KEY: list[str] = ["flow", "cause", "current_nodes", "error"]

_PREVIEW_BYTES = 2048
_PREVIEW_LENGTH = 160

T = TypeVar("T")

MIN_ROWS_TO_CACHE = 5_000
CACHE_TIME_FACTOR = 15
MAX_CACHE_SECONDS = 60

STUCK = "stuck"
OVERDUE_AFTER = timedelta(minutes=2)

_CHART_HOURS = 24
_BAR_HEIGHT = 44

_OVERVIEW_ITEMS = 3
_RECENT_BATCHES = timedelta(days=7)

# Not the site's default cache, which holds sign-in limits and must never be cleared from here.
_cache = LocMemCache("vidima-dashboard", {})


def _redirect_to_first_page(request: HttpRequest) -> HttpResponse:
    """Everyone arrives here after signing in. Send those who may not read threads to their first page."""
    links = registry.links_for(request)
    if not links:
        raise PermissionDenied("Your account has no role that opens any page.")
    return redirect(links[0].url)


@requires(*THREAD_READERS, otherwise=_redirect_to_first_page)
@require_safe
def dashboard(request: HttpRequest) -> HttpResponse:
    open_content(request, "threads")
    listed = thread_list(request)
    context = listed | overview(listed) | {"health": check_health(), "may_start": has_role_anywhere(request, OPERATOR)}
    return page_or_part(request, "vidima/threads/dashboard.html", "vidima/threads/dashboard_live.html", context)


def thread_list(request: HttpRequest, *, flow: str | None = None) -> dict[str, Any]:
    """The context of `vidima/threads/list.html`, filtered by `?status=`, `?flow=` and `?version=`."""
    status, version = request.GET.get("status", ""), request.GET.get("version", "")
    flow = request.GET.get("flow", "") if flow is None else flow
    versions = counts_by_version()
    chosen = [each for each in versions if flow in ("", each.flow) and version in ("", str(each.version))]
    counts = sum((versions[each] for each in chosen), Counter[str]())

    threads = Thread.objects.all() if chosen else Thread.objects.none()
    if chosen and flow:
        threads = threads.filter(flow=flow)
    if chosen and version:
        threads = threads.filter(definition__in=chosen)
    if status == STUCK:
        threads = _stuck(threads)
    elif status:
        threads = threads.filter(status=status) if counts[status] else threads.none()
    return _page_of_threads(request, threads) | {
        "counts": [(each.value, counts[each]) for each in Status],
        "total": counts.total(),
        "versions": versions,
        "status": status,
        "version": version,
        "flow": flow,
        "flow_names": list(dict.fromkeys(each.flow for each in versions)),
    }


def _page_of_threads(request: HttpRequest, threads: QuerySet[Thread]) -> dict[str, Any]:
    page = paginate(request, threads, ["-created_at", "-id"])
    about = previews(page.rows)
    nominal = with_stand_in(page.rows)
    return {"page": page, "rows": [(thread, about.get(thread.id, "")) for thread in page.rows], "stand_in": nominal}


def _threads_of(flow: str) -> QuerySet[Thread]:
    """The threads of `flow`, or all threads if it is empty."""
    if not flow:
        return Thread.objects.all()
    return Thread.objects.filter(flow=flow) if flow in flow_names() else Thread.objects.none()


def flow_names() -> list[str]:
    return list(Definition.objects.order_by("flow").values_list("flow", flat=True).distinct())


def counts_by_version() -> dict[Definition, Counter[str]]:
    """Every stored version, with its thread count by status. The counts come from one index."""
    versions = Definition.objects.defer("description").order_by("flow", "-version").in_bulk()
    counts = {version: Counter[str]() for version in versions.values()}
    for fingerprint, status, count in Thread.objects.values_list("definition", "status").annotate(count=Count("*")):
        if fingerprint in versions:
            counts[versions[fingerprint]][status] = count
    return counts


def with_stand_in(threads: list[Thread]) -> set[Any]:
    """The ids of the threads that called a stand-in model, whose cost is nominal."""
    return set(Call.objects.filter(thread__in=threads, stand_in=True).values_list("thread", flat=True))


def previews(threads: Sequence[Thread]) -> dict[UUID, str]:
    """A short label for each thread, from the first bytes of its input. It is not verified, so it is not evidence."""
    prefetch_related_objects(threads, "definition")
    inputs = {thread.id: thread.definition.graph.inputs for thread in threads}
    starts = blobs.read_starts({thread.id: thread.input_ref for thread in threads}, _PREVIEW_BYTES)
    return {chain: _preview(start, inputs[chain]) for chain, start in starts.items()}


def _preview(start: bytes, inputs: Collection[str]) -> str:
    try:
        changes = from_json(start.decode(errors="ignore"), allow_partial="trailing-strings")["changes"]
        given = [change[2] for change in changes if len(change) == 3 and change[1] in inputs]
    except (KeyError, TypeError, ValueError):  # the thread's own page says what is wrong with its content
        return ""
    words = list(_leaf_texts(given))
    # A number or date means little without its field name, so use them only if there is no text.
    texts = [word for word in words if any(map(str.isalpha, word))]
    return one_line(" · ".join(texts or words), _PREVIEW_LENGTH)


def _leaf_texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value.get(TAG) == FILE and isinstance(file := value.get("value"), dict):
        yield str(file.get("name") or file.get("media_type", ""))
    elif isinstance(value, dict) and TAG in value:
        yield from _leaf_texts(value.get("value"))
    elif isinstance(value, dict) and "base64" in value:  # a file, as release 0.1 stored it
        yield str(value.get("media_type", ""))
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaf_texts(part)
    elif value not in (None, "") and not isinstance(value, bool):
        yield str(value)


def overview(listed: dict[str, Any]) -> dict[str, Any]:
    """The figures and notices above a list of threads. `listed` is the result of `thread_list`."""
    flow = listed["flow"]
    if flow and flow not in listed["flow_names"]:
        return {"tiles": [(status, 0, None) for status, _ in listed["counts"]]}
    threads = _threads_of(flow)
    same_flow = {"flow": flow} if flow else {}
    rows = sum(counts.total() for counts in listed["versions"].values())

    def oldest() -> dict[str, Any]:
        return dict(threads.filter(status__in=LIVE).values_list("status").annotate(since=Min("status_since")))

    since = {} if listed["version"] else cached(("oldest", flow), oldest, rows=rows)
    groups = cached(("failures", flow), lambda: _failure_groups(threads), rows=rows)
    recent = Batch.objects.filter(created_at__gte=clock.now() - _RECENT_BATCHES, **same_flow).order_by("-created_at")
    return {
        "tiles": [(status, count, since.get(status) if count else None) for status, count in listed["counts"]],
        "today": cached(("today", flow), lambda: _today(threads), rows=rows),
        "holdups": cached(("holdups", flow), lambda: _stuck_summary(flow), rows=rows),
        "groups": groups[:_OVERVIEW_ITEMS],
        "group_count": len(groups),
        "batches": [each for each in cached_progress(list(recent[:_OVERVIEW_ITEMS])) if each.is_open],
        "schedules": declared_schedules(flow),
        "provider_outages": current_outages(),
        "pauses": Pause.objects.filter(**same_flow).order_by("flow"),
        "orders": BulkAction.objects.annotate(left=Count("items")).filter(left__gt=0),
    }


def cached_progress(batches: list[Batch]) -> list[Progress]:
    key = tuple((batch.id, batch.cancelled_at, batch.feeding, batch.trouble, batch.name) for batch in batches)
    return cached(key, lambda: progress_of(batches), rows=sum(batch.size for batch in batches))


def cached(key: object, compute: Callable[[], T], *, rows: int) -> T:
    """Cache a figure for a multiple of the time it took, so pages left open use a small share of the database."""
    if rows < MIN_ROWS_TO_CACHE:
        return compute()
    digest = sha256(repr((key, current_scope())).encode())
    value: T | None = _cache.get(digest)
    if value is None:
        started = time.monotonic()
        value = compute()
        _cache.set(digest, value, min((time.monotonic() - started) * CACHE_TIME_FACTOR, MAX_CACHE_SECONDS))
    return value


def clear_cache() -> None:
    """Call this after an action, so the user sees its result at once."""
    _cache.clear()


class Hour(NamedTuple):
    start: datetime
    completed: int
    cancelled: int
    failed: int
    height: int  # of the whole bar
    failed_height: int

    @property
    def ended(self) -> int:
        return self.completed + self.cancelled + self.failed

    @property
    def label(self) -> str:
        return f"{self.start:%H:%M} UTC"


@dataclass(frozen=True)
class Today:
    started: int
    completed: int
    failed: int
    spent_usd: Decimal  # on the calls that have a price
    unpriced_calls: int
    hours: list[Hour]


def _today(threads: QuerySet[Thread]) -> Today:
    """Throughput and spend. Days are in UTC, as for daily budgets."""
    now = clock.now().astimezone(UTC)
    this_hour = now.replace(minute=0, second=0, microsecond=0)
    midnight = this_hour.replace(hour=0)
    starts = [this_hour - timedelta(hours=back) for back in reversed(range(_CHART_HOURS))]
    # Take the hour from the timestamp's text, because truncating on SQLite calls into Python for each row.
    ended = threads.filter(finished_at__gte=starts[0]).annotate(hour=Substr(Cast("finished_at", TextField()), 1, 13))
    tallies = ended.values_list("hour", "status").annotate(count=Count("*"))
    counts = Counter({(hour, status): count for hour, status, count in tallies})
    named = {start: f"{start:%Y-%m-%d %H}" for start in starts}
    hours = _bars(
        [
            (at, counts[hour, Status.COMPLETED], counts[hour, Status.CANCELLED], counts[hour, Status.FAILED])
            for at, hour in named.items()
        ]
    )

    new = threads.filter(created_at__gte=midnight).aggregate(
        count=Count("*"), nanos=Sum("cost_nanos"), unpriced=Sum("unpriced_calls")
    )
    carried_over = threads.filter(created_at__lt=midnight, updated_at__gte=midnight)
    calls = Call.objects.filter(thread__in=carried_over, started_at__gte=midnight).exclude(finished_at=None)
    old = calls.aggregate(nanos=Sum("cost_nanos"), unpriced=Count("number", filter=Q(cost_nanos=None)))
    return Today(
        started=new["count"],
        completed=sum(hour.completed for hour in hours if hour.start >= midnight),
        failed=sum(hour.failed for hour in hours if hour.start >= midnight),
        spent_usd=from_nanos(int(new["nanos"] or 0) + int(old["nanos"] or 0)),
        unpriced_calls=(new["unpriced"] or 0) + old["unpriced"],
        hours=hours,
    )


def _bars(counts: list[tuple[datetime, int, int, int]]) -> list[Hour]:
    most = max(sum(ended) for _, *ended in counts)

    def height(count: int) -> int:
        return max(round(_BAR_HEIGHT * count / most), 3) if count else 0

    return [
        Hour(start, completed, cancelled, failed, height(completed + cancelled + failed), height(failed))
        for start, completed, cancelled, failed in counts
    ]


class StuckThreads(NamedTuple):
    threads: int
    since: datetime
    finding: str
    advice: str


def _stuck(threads: QuerySet[Thread]) -> QuerySet[Thread]:
    """Threads that should be running and are not. Waiting for a person, a value or a batch does not count."""
    return threads.filter(
        id__in=Branch.objects.filter(_lacking_code() | _unclaimed() | _past_deadline()).values("thread")
    )


def _stuck_summary(flow: str = "") -> list[StuckThreads]:
    kinds = (
        (_unclaimed(), "ready, but no worker has taken a step", "Check that workers run, or add some."),
        (
            _past_deadline(),
            "past a lease or a deadline",
            "The sweeper should have acted. Check that it runs, and read its log.",
        ),
        (_lacking_code(), "of a version that no worker has the code of", "Add that version to VIDIMA_FLOWS."),
    )
    found = []
    for condition, finding, advice in kinds:
        branches = Branch.objects.filter(condition, **({"thread__flow": flow} if flow else {}))
        total = branches.aggregate(
            count=Count("thread", distinct=True), due=Min("due_at"), since=Min("thread__status_since")
        )
        if total["count"]:
            found.append(
                StuckThreads(
                    total["count"], total["due"] if total["due"] < _cutoff() else total["since"], finding, advice
                )
            )
    return found


def _cutoff() -> datetime:
    return clock.now() - OVERDUE_AFTER


def _unclaimed() -> Q:
    # Threads of low priority may queue for a long time, so they are stuck only when none of them makes progress.
    moving = Thread.objects.filter(priority=Priority.LOW, updated_at__gte=_cutoff(), step_count__gt=0)
    overdue = Q(phase=Phase.READY, due_at__lt=_cutoff())
    if not Branch.objects.filter(overdue, priority=Priority.LOW).exists() or moving.exists():
        overdue &= Q(priority__gt=Priority.LOW)
    return overdue & ~Q(thread__flow__in=Pause.objects.values("flow")) & ~Q(thread__cause=Cause.NO_DEFINITION)


def _past_deadline() -> Q:
    return Q(phase__in=[Phase.RUNNING, Phase.REVIEW, Phase.WAITING], due_at__lt=_cutoff())


def _lacking_code() -> Q:
    waiting = Thread.objects.filter(status=Status.RUNNING, cause=Cause.NO_DEFINITION)
    return Q(phase=Phase.READY, thread__in=waiting)


@dataclass(frozen=True)
class FailureGroup:
    """Failed threads with the same flow, cause, nodes and kind of error. None of these is content."""

    flow: str
    cause: str
    nodes: list[str]
    errors: list[str]  # one reason, as each format stored it
    count: int
    first_at: datetime
    last_at: datetime

    @property
    def id(self) -> str:
        return sha256(json.dumps([self.flow, self.cause, self.nodes, read(self.errors[0])]).encode())[:16]

    @property
    def title(self) -> str:
        what = sentence(self.errors[0]) or _FAILURE_CAUSES.get(Cause(self.cause), "failed")
        return f"{', '.join(self.nodes) or 'The thread'} {what}"

    @property
    def can_retry(self) -> bool:
        return self.cause != Cause.FAIL

    def merged(self, other: "FailureGroup") -> "FailureGroup":
        first_at, last_at = min(self.first_at, other.first_at), max(self.last_at, other.last_at)
        errors, count = self.errors + other.errors, self.count + other.count
        return FailureGroup(self.flow, self.cause, self.nodes, errors, count, first_at, last_at)

    def threads(self) -> QuerySet[Thread]:
        alike = Thread.objects.filter(flow=self.flow, cause=self.cause, current_nodes=self.nodes)
        return _failed(alike).filter(Q(error__in=self.errors))


@requires(*THREAD_READERS)
@require_safe
def failures(request: HttpRequest) -> HttpResponse:
    flow = request.GET.get("flow", "")
    return render(
        request, "vidima/operations/failures.html", {"groups": _failure_groups(_threads_of(flow)), "flow": flow}
    )


@requires(*THREAD_READERS)
@require_safe
def failure(request: HttpRequest, group_id: str) -> HttpResponse:
    group = _find_group(group_id)
    return _failure_page(request, group) if group else _group_is_empty(request)


@requires(OPERATOR)
@require_http_methods(["POST"])
def settle_failure(request: HttpRequest, group_id: str) -> HttpResponse:
    if (group := _find_group(group_id)) is None:
        return _group_is_empty(request)
    verb = request.POST.get("verb", "")
    reason = typed_text(request, "reason")
    try:
        if verb not in ((RETRY, CANCEL) if group.can_retry else (CANCEL,)):
            raise Refused("These threads cannot be retried, since the flow itself chose to fail them.")
        # Only threads that had failed when the page was rendered. The user has not seen later failures.
        ids = list(group.threads().filter(status_since__lte=_seen_until(request)).values_list("id", flat=True))
        action = create_bulk_action(verb, ids, by=Actor.of(request.user), reason=reason)
    except Refused as refusal:
        return _failure_page(request, group, reason=reason, refusal=str(refusal))
    words = ("Retried", "Retrying") if verb == RETRY else ("Cancelled", "Cancelling")
    did = words[0] if run_bulk_action(action, seconds=SECONDS_IN_REQUEST) else words[1]
    clear_cache()
    messages.success(request, f"{did} {count_of(len(ids), 'thread')}.")
    return redirect("vidima_workflow:dashboard")


def _failure_groups(threads: QuerySet[Thread]) -> list[FailureGroup]:
    """The largest first."""
    rows = _failed(threads).values_list(*_FAILURE_KEY)
    totals = rows.annotate(count=Count("*"), first=Min("status_since"), last=Max("status_since"))
    groups: dict[str, FailureGroup] = {}
    for flow, cause, nodes, error, count, first, last in totals.order_by():
        group = FailureGroup(flow, cause, nodes, [error], count, first, last)
        groups[group.id] = group.merged(groups[group.id]) if group.id in groups else group
    return sorted(groups.values(), key=lambda group: (group.count, group.last_at), reverse=True)


def _failed(threads: QuerySet[Thread]) -> QuerySet[Thread]:
    """Erased threads are excluded, because they can be neither retried nor cancelled."""
    faults = (StepStatus.FAILED, StepStatus.CRASHED, StepStatus.TIMED_OUT)
    last = StoredStep.objects.filter(thread=OuterRef("pk"), status__in=faults).order_by("-number").values("reason")[:1]
    error = Case(When(cause=Cause.ERROR, then=Subquery(last)), output_field=TextField())
    failed = threads.filter(status=Status.FAILED, erased_at=None)
    return failed.annotate(error=Coalesce(error, Value(""), output_field=TextField()))


def _seen_until(request: HttpRequest) -> datetime:
    try:
        return datetime.strptime(request.POST.get("seen", ""), "%Y-%m-%dT%H:%M:%S.%f%z")
    except ValueError:
        raise Refused("This form is out of date. Look at the threads, and send it again.") from None


def _find_group(group_id: str) -> FailureGroup | None:
    return next((group for group in _failure_groups(Thread.objects.all()) if group.id == group_id), None)


def _group_is_empty(request: HttpRequest) -> HttpResponse:
    messages.info(request, "No thread is left in that group.")
    return redirect("vidima_workflow:failures")


def _failure_page(request: HttpRequest, group: FailureGroup, *, reason: str = "", refusal: str = "") -> HttpResponse:
    open_content(request, "threads")
    context = _page_of_threads(request, group.threads()) | {"group": group, "reason": reason, "refusal": refusal}
    context |= {"may_act": has_role(request, OPERATOR), "seen": group.last_at.isoformat(timespec="microseconds")}
    return render(request, "vidima/operations/failure.html", context, status=422 if refusal else 200)
