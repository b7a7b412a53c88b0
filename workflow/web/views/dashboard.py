"""`/`: what runs, what waits and what has ended.

Failed threads, grouped by what they have in common: flow, cause, node and kind of error. None of that is content.

`/failures/`: failed threads by cause, to be retried or cancelled together.

What each thread in a list is about, from the first bytes of its input. A label, never evidence.

What stands above a list of threads: how long they have waited, today's figures, and whatever needs someone.

Figures that read many rows are cached for a while, so that pages left open take a small share of the database.

Threads that should be moving and are not. Waiting for a person, a value or one's turn in a batch is not stuck.

A filtered, paged list of threads, for the dashboard and for other pages.

Throughput and spend. A day is UTC's, as a daily budget's is.
"""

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
    BinaryField,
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
from django.utils.encoding import force_bytes
from django.views.decorators.http import require_http_methods, require_safe
from pydantic_core import from_json

from workflow.batches.actions import CANCEL, RETRY, SECONDS_IN_REQUEST, create_bulk_action, run_bulk_action
from workflow.batches.results import Progress, progress_of
from workflow.definition.stored_json import TAG
from workflow.errors import Refused
from workflow.health import check_health
from workflow.machine.enums import LIVE, Actor, Cause, Phase, Status, StepStatus, one_line
from workflow.models import Batch, Blob, Branch, BulkAction, Call, Definition, Pause, Step, Thread
from workflow.money import from_nanos
from workflow.signing.canonical import sha256
from workflow.store import clock
from workflow.text import count_of
from workflow.web import registry
from workflow.web.http import page_or_part, typed_text
from workflow.web.pagination import paginate
from workflow.web.permissions import OPERATOR, THREAD_READERS, has_role, open_content, requires

_CAUSES = {
    Cause.FAIL: "led to FAIL, as the flow is written",
    Cause.ROUTE: "could not choose its next edge",
    Cause.VISITS: "was visited too often",
    Cause.BUDGET: "ran out of budget",
    Cause.STEPS: "reached the limit of steps",
    Cause.UNVERIFIED: "found a record that does not verify",
    Cause.EXPIRED: "expired with no decision",
    Cause.GAVE_UP: "was given up by an admin",
}
_KEY = ("flow", "cause", "current_nodes", "error")


@dataclass(frozen=True)
class FailureGroup:
    flow: str
    cause: str
    nodes: list[str]
    error: str
    count: int
    first_at: datetime
    last_at: datetime

    @property
    def id(self) -> str:
        return sha256(json.dumps([self.flow, self.cause, self.nodes, self.error]).encode())[:16]

    @property
    def title(self) -> str:
        what = self.error or _CAUSES.get(Cause(self.cause), "failed")
        return f"{', '.join(self.nodes) or 'The thread'} {what}"

    @property
    def can_retry(self) -> bool:
        return self.cause != Cause.FAIL

    def threads(self) -> QuerySet[Thread]:
        key = dict(zip(_KEY, (self.flow, self.cause, self.nodes, self.error), strict=True))
        return _failed(Thread.objects.all()).filter(**key)


def failure_groups(threads: QuerySet[Thread]) -> list[FailureGroup]:
    """The largest first."""
    groups = _failed(threads).values_list(*_KEY)
    totals = groups.annotate(count=Count("*"), first=Min("status_since"), last=Max("status_since"))
    return [FailureGroup(*group) for group in totals.order_by("-count", "-last")]


def _failed(threads: QuerySet[Thread]) -> QuerySet[Thread]:
    """Without the erased, which can be neither retried nor cancelled."""
    faults = (StepStatus.FAILED, StepStatus.CRASHED, StepStatus.TIMED_OUT)
    last = Step.objects.filter(thread=OuterRef("pk"), status__in=faults).order_by("-number").values("reason")[:1]
    error = Case(When(cause=Cause.ERROR, then=Subquery(last)), output_field=TextField())
    failed = threads.filter(status=Status.FAILED, erased_at=None)
    return failed.annotate(error=Coalesce(error, Value(""), output_field=TextField()))


_BYTES_READ = 2048
_LENGTH = 160


def previews(threads: Sequence[Thread]) -> dict[UUID, str]:
    prefetch_related_objects(threads, "definition")
    inputs = {thread.id: thread.definition.graph.inputs for thread in threads}
    blobs = Blob.objects.filter(chain__in=inputs, digest__in=[thread.input_ref for thread in threads])
    starts = blobs.values_list("chain", Substr("body", 1, _BYTES_READ, output_field=BinaryField()))
    return {chain: _gist(force_bytes(start), inputs[chain]) for chain, start in starts}


def _gist(start: bytes, inputs: Collection[str]) -> str:
    try:
        changes = from_json(start.decode(errors="ignore"), allow_partial="trailing-strings")["changes"]
        given = [change[2] for change in changes if len(change) == 3 and change[1] in inputs]
    except (KeyError, TypeError, ValueError):  # the thread's own page says what is wrong with its content
        return ""
    words = list(_words(given))
    # A number or a date says little without its field's name, so these serve only where there is nothing else.
    texts = [word for word in words if any(map(str.isalpha, word))]
    return one_line(" · ".join(texts or words), _LENGTH)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and TAG in value:
        yield from _words(value.get("value"))
    elif isinstance(value, dict) and "base64" in value:  # an attachment
        yield str(value.get("media_type", ""))
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _words(part)
    elif value not in (None, "") and not isinstance(value, bool):
        yield str(value)


T = TypeVar("T")

MIN_ROWS_TO_CACHE = 5_000
CACHE_TIME_FACTOR = 15
MAX_CACHE_SECONDS = 60


STUCK = "stuck"
OVERDUE_AFTER = timedelta(minutes=2)


class Holdup(NamedTuple):
    threads: int
    since: datetime
    finding: str
    advice: str


def stuck(threads: QuerySet[Thread]) -> QuerySet[Thread]:
    return threads.filter(id__in=Branch.objects.filter(_lacking_code() | _untaken() | _unswept()).values("thread"))


def holdups(flow: str = "") -> list[Holdup]:
    kinds = (
        (_untaken(), "ready, but no worker has taken a step", "Check that workers run, or add some."),
        (
            _unswept(),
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
                Holdup(total["count"], total["due"] if total["due"] < _cutoff() else total["since"], finding, advice)
            )
    return found


def _cutoff() -> datetime:
    return clock.now() - OVERDUE_AFTER


def _untaken() -> Q:
    # A batch's rows queue for as long as it takes, so they are stuck only when none of them moves.
    moving = Thread.objects.filter(bulk=True, updated_at__gte=_cutoff(), step_count__gt=0)
    long_queued = Branch.objects.filter(phase=Phase.READY, bulk=True, due_at__lt=_cutoff())
    lanes = [False, True] if long_queued.exists() and not moving.exists() else [False]
    overdue = Q(phase=Phase.READY, bulk__in=lanes, due_at__lt=_cutoff())
    return overdue & ~Q(thread__flow__in=Pause.objects.values("flow")) & ~Q(thread__cause=Cause.NO_DEFINITION)


def _unswept() -> Q:
    # Both lanes are named so that the index, which starts with phase and lane, serves the query.
    return Q(phase__in=[Phase.RUNNING, Phase.REVIEW, Phase.WAITING], bulk__in=[False, True], due_at__lt=_cutoff())


def _lacking_code() -> Q:
    waiting = Thread.objects.filter(status=Status.RUNNING, cause=Cause.NO_DEFINITION)
    return Q(phase=Phase.READY, thread__in=waiting)


def flow_names() -> list[str]:
    return list(Definition.objects.order_by("flow").values_list("flow", flat=True).distinct())


def of_flow(flow: str) -> QuerySet[Thread]:
    """All threads, for no name."""
    if not flow:
        return Thread.objects.all()
    return Thread.objects.filter(flow=flow) if flow in flow_names() else Thread.objects.none()


def counts_by_version() -> dict[Definition, Counter[str]]:
    """Every stored version, with its threads by status. One index holds all that this reads."""
    versions = Definition.objects.defer("description").order_by("flow", "-version").in_bulk()
    counts = {version: Counter[str]() for version in versions.values()}
    for fingerprint, status, count in Thread.objects.values_list("definition", "status").annotate(count=Count("*")):
        if fingerprint in versions:
            counts[versions[fingerprint]][status] = count
    return counts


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
        threads = stuck(threads)
    elif status:
        threads = threads.filter(status=status) if counts[status] else threads.none()
    return rows_of(request, threads) | {
        "counts": [(each.value, counts[each]) for each in Status],
        "total": counts.total(),
        "versions": versions,
        "status": status,
        "version": version,
        "flow": flow,
        "flow_names": list(dict.fromkeys(each.flow for each in versions)),
    }


def rows_of(request: HttpRequest, threads: QuerySet[Thread]) -> dict[str, Any]:
    page = paginate(request, threads, ["-created_at", "-id"])
    about = previews(page.rows)
    nominal = with_stand_in(page.rows)
    return {"page": page, "rows": [(thread, about.get(thread.id, "")) for thread in page.rows], "stand_in": nominal}


def with_stand_in(threads: list[Thread]) -> set[Any]:
    """The ids of those whose cost is nominal."""
    return set(Call.objects.filter(thread__in=threads, stand_in=True).values_list("thread", flat=True))


@requires(*THREAD_READERS)
@require_safe
def failures(request: HttpRequest) -> HttpResponse:
    flow = request.GET.get("flow", "")
    return render(request, "vidima/operations/failures.html", {"groups": failure_groups(of_flow(flow)), "flow": flow})


@requires(*THREAD_READERS)
@require_safe
def failure(request: HttpRequest, group_id: str) -> HttpResponse:
    group = _group(group_id)
    return _page(request, group) if group else _gone(request)


@requires(OPERATOR)
@require_http_methods(["POST"])
def settle_failure(request: HttpRequest, group_id: str) -> HttpResponse:
    if (group := _group(group_id)) is None:
        return _gone(request)
    verb = request.POST.get("verb", "")
    reason = typed_text(request, "reason")
    try:
        if verb not in ((RETRY, CANCEL) if group.can_retry else (CANCEL,)):
            raise Refused("These threads cannot be retried, since the flow itself chose to fail them.")
        # Only those that had failed when the page was drawn: what came later was not seen, or is a retry's own result.
        ids = list(group.threads().filter(status_since__lte=_seen(request)).values_list("id", flat=True))
        order = create_bulk_action(verb, ids, by=Actor.of(request.user), reason=reason)
    except Refused as refusal:
        return _page(request, group, reason=reason, refusal=str(refusal))
    words = ("Retried", "Retrying") if verb == RETRY else ("Cancelled", "Cancelling")
    did = words[0] if run_bulk_action(order, seconds=SECONDS_IN_REQUEST) else words[1]
    clear_cache()
    messages.success(request, f"{did} {count_of(len(ids), 'thread')}.")
    return redirect("vidima_workflow:dashboard")


def _seen(request: HttpRequest) -> datetime:
    try:
        return datetime.strptime(request.POST.get("seen", ""), "%Y-%m-%dT%H:%M:%S.%f%z")
    except ValueError:
        raise Refused("This form is out of date. Look at the threads, and send it again.") from None


def _group(group_id: str) -> FailureGroup | None:
    return next((group for group in failure_groups(Thread.objects.all()) if group.id == group_id), None)


def _gone(request: HttpRequest) -> HttpResponse:
    messages.info(request, "No thread is left in that group.")
    return redirect("vidima_workflow:failures")


def _page(request: HttpRequest, group: FailureGroup, *, reason: str = "", refusal: str = "") -> HttpResponse:
    open_content(request, "threads")
    context = rows_of(request, group.threads()) | {"group": group, "reason": reason, "refusal": refusal}
    context |= {"may_act": has_role(request, OPERATOR), "seen": group.last_at.isoformat(timespec="microseconds")}
    return render(request, "vidima/operations/failure.html", context, status=422 if refusal else 200)


HOURS = 24
BAR_HEIGHT = 44


class Hour(NamedTuple):
    start: datetime
    completed: int
    failed: int
    height: int  # of the whole bar
    failed_height: int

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


def today(threads: QuerySet[Thread]) -> Today:
    now = clock.now().astimezone(UTC)
    this_hour = now.replace(minute=0, second=0, microsecond=0)
    midnight = this_hour.replace(hour=0)
    starts = [this_hour - timedelta(hours=back) for back in reversed(range(HOURS))]
    # The hour is cut from the time's text, since SQLite would call into Python for each row to truncate it.
    ended = threads.filter(finished_at__gte=starts[0]).annotate(hour=Substr(Cast("finished_at", TextField()), 1, 13))
    tallies = ended.values_list("hour", "status").annotate(count=Count("*"))
    counts = Counter({(hour, status): count for hour, status, count in tallies})
    named = {start: f"{start:%Y-%m-%d %H}" for start in starts}
    hours = _bars([(at, counts[hour, Status.COMPLETED], counts[hour, Status.FAILED]) for at, hour in named.items()])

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


def _bars(counts: list[tuple[datetime, int, int]]) -> list[Hour]:
    most = max(completed + failed for _, completed, failed in counts)

    def height(count: int) -> int:
        return max(round(BAR_HEIGHT * count / most), 3) if count else 0

    return [Hour(start, done, failed, height(done + failed), height(failed)) for start, done, failed in counts]


SHOWN = 3
RECENT = timedelta(days=7)


def overview(listed: dict[str, Any]) -> dict[str, Any]:
    """`listed` is what `thread_list` gave."""
    flow = listed["flow"]
    if flow and flow not in listed["flow_names"]:
        return {"tiles": [(status, 0, None) for status, _ in listed["counts"]]}
    threads = of_flow(flow)
    same_flow = {"flow": flow} if flow else {}
    rows = sum(counts.total() for counts in listed["versions"].values())

    def oldest() -> dict[str, Any]:
        return dict(threads.filter(status__in=LIVE).values_list("status").annotate(since=Min("status_since")))

    since = {} if listed["version"] else cached(("oldest", flow), oldest, rows=rows)
    groups = cached(("failures", flow), lambda: failure_groups(threads), rows=rows)
    recent = Batch.objects.filter(created_at__gte=clock.now() - RECENT, **same_flow).order_by("-created_at")
    return {
        "tiles": [(status, count, since.get(status) if count else None) for status, count in listed["counts"]],
        "today": cached(("today", flow), lambda: today(threads), rows=rows),
        "holdups": cached(("holdups", flow), lambda: holdups(flow), rows=rows),
        "groups": groups[:SHOWN],
        "group_count": len(groups),
        "batches": [each for each in progress_shown(list(recent[:SHOWN])) if each.is_open],
        "pauses": Pause.objects.filter(**same_flow).order_by("flow"),
        "orders": BulkAction.objects.annotate(left=Count("items")).filter(left__gt=0),
    }


def progress_shown(batches: list[Batch]) -> list[Progress]:
    key = tuple((batch.id, batch.cancelled_at, batch.feeding, batch.trouble, batch.name) for batch in batches)
    return cached(key, lambda: progress_of(batches), rows=sum(batch.size for batch in batches))


def _to_own_pages(request: HttpRequest) -> HttpResponse:
    """Everyone lands here after signing in, so those who may not read threads go on to where they work."""
    links = registry.links_for(request)
    if not links:
        raise PermissionDenied("Your account has no role that opens any page.")
    return redirect(links[0].url)


@requires(*THREAD_READERS, otherwise=_to_own_pages)
@require_safe
def dashboard(request: HttpRequest) -> HttpResponse:
    open_content(request, "threads")
    listed = thread_list(request)
    context = listed | overview(listed) | {"health": check_health(), "may_start": has_role(request, OPERATOR)}
    return page_or_part(request, "vidima/threads/dashboard.html", "vidima/threads/dashboard_live.html", context)


# Not the site's default cache, which holds sign-in limits and must never be cleared from here.
_cache = LocMemCache("vidima-dashboard", {})


def cached(key: object, compute: Callable[[], T], *, rows: int) -> T:
    """Cache a figure for a multiple of the time it took, so pages left open use a small share of the database."""
    if rows < MIN_ROWS_TO_CACHE:
        return compute()
    digest = sha256(repr(key).encode())
    value: T | None = _cache.get(digest)
    if value is None:
        started = time.monotonic()
        value = compute()
        _cache.set(digest, value, min((time.monotonic() - started) * CACHE_TIME_FACTOR, MAX_CACHE_SECONDS))
    return value


def clear_cache() -> None:
    """Call this after an action, so the user sees its result at once."""
    _cache.clear()
