"""Failed threads, grouped by what they have in common: flow, cause, node and kind of error. None of that is content."""

import json
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Case, Count, Max, Min, OuterRef, QuerySet, Subquery, TextField, Value, When
from django.db.models.functions import Coalesce

from workflow.models import Step, Thread
from workflow.rules.words import Cause, Status, StepStatus
from workflow.signing.canonical import sha256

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
