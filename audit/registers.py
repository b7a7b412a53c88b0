"""Registers: the lists of all decisions, overruled policies, reconciliations, changes of role and readings.

They read the rows and events that `vidima verify` checks, and no index.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, date, datetime, time
from typing import Any, ClassVar, NamedTuple
from uuid import UUID

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast

from review.accounts import actions as accounts
from review.evidence import content_of
from review.models import OPEN, WITHDRAWN, Decision, ReviewRequest, UnknownOutcome
from workflow.definition.stored_json import plain
from workflow.machine.chain import INSTALLATION
from workflow.machine.enums import Actor, Answer, Outcome
from workflow.models import Event, Thread
from workflow.store.transaction import CONTENT_EXPORTED
from workflow.teams import EVERY_TEAM, current_scope, role_and_team
from workflow.text import label
from workflow.web.formatting import look_of
from workflow.web.permissions import CONTENT_READ
from workflow.web.views.threads import read_texts

_ROWS_PER_QUERY = 500

Line = dict[str, str | datetime]


class Query(NamedTuple):
    person: str = ""
    flow: str = ""
    outcome: str = ""
    since: date | None = None
    until: date | None = None


class Register(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    about: ClassVar[str]
    outcomes: ClassVar[Mapping[str, str]]  # each with its label
    columns: ClassVar[tuple[str, ...]]
    content_columns: ClassVar[tuple[str, ...]] = ()
    order: ClassVar[tuple[str, ...]]  # oldest first
    time_field: ClassVar[str]
    outcome_field: ClassVar[str]
    flow_field: ClassVar[str | None] = None

    @abstractmethod
    def rows(self) -> QuerySet[Any]: ...

    @abstractmethod
    def lines(self, rows: Sequence[Any], *, content: bool) -> list[Line]:
        """For each row, the value of each column. Content is read only if it is asked for."""

    def matching(self, query: Query) -> QuerySet[Any]:
        rows = self.rows()
        if query.person:
            rows = rows.filter(self._of_person(query.person))
        if query.flow and self.flow_field:
            rows = rows.filter(**{self.flow_field: query.flow})
        if query.outcome:
            rows = rows.filter(self._with_outcome(query.outcome))
        for lookup, day, moment in (("gte", query.since, time.min), ("lte", query.until, time.max)):
            if day:
                rows = rows.filter(**{f"{self.time_field}__{lookup}": datetime.combine(day, moment, UTC)})
        return rows

    def people(self) -> set[str]:
        named = self.rows().order_by().values_list("actor_name", "actor").distinct()
        return {name or actor for name, actor in named}

    def table(self, query: Query, *, content: bool) -> Iterator[Sequence[str | datetime]]:
        """The headings, then all that matches. It uses separate queries, so a slow download holds no cursor open."""
        columns = self.columns + self.content_columns if content else self.columns
        yield columns
        matching, beyond = self.matching(query).order_by(*self.order), Q()
        while rows := list(matching.filter(beyond)[:_ROWS_PER_QUERY]):
            yield from ([line[name] for name in columns] for line in self.lines(rows, content=content))
            beyond = self._after(rows[-1])

    def _after(self, row: Any) -> Q:
        return Q(**{f"{self.order[0]}__gt": getattr(row, self.order[0])})

    def _of_person(self, name: str) -> Q:
        return Q(actor_name=name) | Q(actor_name="", actor=name)

    def _with_outcome(self, outcome: str) -> Q:
        return Q(**{self.outcome_field: outcome})


class Decisions(Register):
    name, title = "decisions", "Decisions"
    about = "Every answer to a request, by a person or by policy, and every expiry."
    outcomes = {each.value: look_of(each).word for each in Outcome}
    columns: ClassVar[tuple[str, ...]] = (
        *("time_utc", "person", "outcome", "final", "flow", "gate", "role", "against_policy", "items_changed"),
        *("authenticated", "thread", "request"),
    )
    content_columns: ClassVar[tuple[str, ...]] = ("subject", "comment")
    order, time_field, outcome_field, flow_field = ("id",), "decided_at", "outcome", "request__flow"

    def rows(self) -> QuerySet[Decision]:
        return Decision.objects.select_related("request").defer("request__search_text")

    def lines(self, rows: Sequence[Decision], *, content: bool) -> list[Line]:
        comments = _texts((row.request.thread_id, row.comment_ref) for row in rows if content)
        return [
            {
                "time_utc": row.decided_at,
                "person": row.actor_name or row.actor,
                "outcome": row.outcome,
                "final": _yes_or_no(row.final),
                "flow": row.request.flow,
                "gate": row.request.gate,
                "role": row.request.role,
                "against_policy": _yes_or_no(row.request.against_policy),
                "items_changed": _yes_or_no(row.final and row.request.changed_items),
                "authenticated": row.authenticated,
                "thread": str(row.request.thread_id),
                "request": str(row.request_id),
                "subject": row.request.summary if content else "",
                "comment": comments.get(row.comment_ref, ""),
            }
            for row in rows
        ]


class Overrules(Decisions):
    name, title = "overrules", "Overruled policies"
    about = "Every approval of something that a policy check had refused. The outcome is that of its request."
    outcomes = {**Decisions.outcomes, OPEN: "Still open", WITHDRAWN: "Withdrawn"}
    content_columns = ("subject", "policy", "comment")
    outcome_field = "request__status"

    def rows(self) -> QuerySet[Decision]:
        return super().rows().filter(outcome=Outcome.APPROVED, request__against_policy=True)

    def lines(self, rows: Sequence[Decision], *, content: bool) -> list[Line]:
        return [
            line | {"outcome": row.request.status, "policy": _refusals(row.request) if content else ""}
            for row, line in zip(rows, super().lines(rows, content=content), strict=True)
        ]


class Reconciliations(Register):
    name, title = "reconciliations", "Reconciliations"
    about = "Every answer about an effect whose outcome was unknown, by an admin or by its probe."
    outcomes = {
        Answer.HAPPENED: "Happened",
        Answer.RUN_AGAIN: "Did not happen",
        Answer.GIVE_UP: "Given up",
        Answer.PROBE: "Found by its probe",
    }
    columns = ("time_utc", "person", "outcome", "flow", "effect", "unknown_since_utc", "authenticated", "thread")
    content_columns = ("reason",)
    order, time_field, outcome_field, flow_field = ("settled_at", "id"), "settled_at", "answer", "thread__flow"

    def rows(self) -> QuerySet[UnknownOutcome]:
        return UnknownOutcome.objects.filter(settled_at__isnull=False).select_related("thread")

    def lines(self, rows: Sequence[Any], *, content: bool) -> list[Line]:
        reasons = _texts((row.thread_id, row.reason_ref) for row in rows if content)
        return [
            {
                "time_utc": row.settled_at,
                "person": row.actor_name or row.actor,
                "outcome": row.answer,
                "flow": row.thread.flow,
                "effect": row.node,
                "unknown_since_utc": row.opened_at,
                "authenticated": row.authenticated,
                "thread": str(row.thread_id),
                "reason": reasons.get(row.reason_ref, ""),
            }
            for row in rows
        ]

    def _after(self, row: Any) -> Q:
        return super()._after(row) | Q(settled_at=row.settled_at, id__gt=row.id)


class _Events(Register):
    kinds: ClassVar[tuple[str, ...]]
    order, time_field = ("seq",), "at"

    def rows(self) -> QuerySet[Event]:
        return Event.objects.filter(chain=INSTALLATION, kind__in=self.kinds).alias(text=Cast("data", TextField()))


class Roles(_Events):
    name, title = "roles", "Changes of role"
    about = "Every role given or taken, and every account closed or reopened. A person matches on either side."
    outcomes = {"given": "Given", "taken": "Taken", "closed": "Closed", "reopened": "Reopened"}
    columns = ("time_utc", "account", "change", "given", "taken", "roles_after", "by", "account_id")
    kinds = (accounts.ADDED, accounts.ROLES_CHANGED, accounts.CLOSED, accounts.REOPENED)

    def people(self) -> set[str]:
        return super().people() | set(_account_names(self.rows()).values())

    def lines(self, rows: Sequence[Event], *, content: bool) -> list[Line]:
        names = _account_names(rows)
        return [
            {
                "time_utc": row.at,
                "account": names.get(row.data["account"], row.data["account"]),
                "change": row.kind.removeprefix("account."),
                "given": _in_scope(row.data.get("roles" if row.kind == accounts.ADDED else "added", ())),
                "taken": _in_scope(row.data.get("removed", ())),
                "roles_after": _in_scope(row.data.get("roles", ())),
                "by": row.actor_name or row.actor,
                "account_id": row.data["account"],
            }
            for row in rows
        ]

    def _of_person(self, name: str) -> Q:
        account = accounts.named(name)
        return super()._of_person(name) | (Q(text__contains=f'"{Actor.of(account).id}"') if account else Q())

    def _with_outcome(self, outcome: str) -> Q:
        return {
            "given": Q(text__contains='"added":["') | Q(kind=accounts.ADDED, text__contains='"roles":["'),
            "taken": Q(text__contains='"removed":["'),
            "closed": Q(kind=accounts.CLOSED),
            "reopened": Q(kind=accounts.REOPENED),
        }[outcome]


class Readings(_Events):
    name, title = "access_log", "Access log"
    about = "Every page of content that anyone opened or exported."
    outcomes = {"read": "Read", "exported": "Exported"}
    columns = ("time_utc", "person", "outcome", "page", "threads", "details")
    kinds = (CONTENT_READ, CONTENT_EXPORTED)

    def lines(self, rows: Sequence[Event], *, content: bool) -> list[Line]:
        return [
            {
                "time_utc": row.at,
                "person": row.actor_name or row.actor,
                "outcome": row.kind.removeprefix("content."),
                "page": row.data["page"],
                "threads": row.data.get("thread") or " ".join(row.data.get("threads", ())),
                "details": _details(row.data),
            }
            for row in rows
        ]

    def _with_outcome(self, outcome: str) -> Q:
        return Q(kind=f"content.{outcome}")


REGISTERS = (Decisions(), Overrules(), Reconciliations(), Roles())
ACCESS_LOG = Readings()


def _in_scope(grants: Iterable[str]) -> str:
    """A team's auditor is not told of a member's roles in other teams."""
    scope = current_scope()
    return ", ".join(each for each in grants if scope is None or role_and_team(each)[1] in (*scope.teams, EVERY_TEAM))


def _yes_or_no(value: object) -> str:
    return "yes" if value else "no"


def _texts(named: Iterable[tuple[UUID, str | None]]) -> dict[str | None, str]:
    """By digest, the text of each blob. A digest is salted, so two threads never share one."""
    refs = defaultdict(list)
    for thread_id, ref in named:
        if ref:
            refs[thread_id].append(ref)
    threads = Thread.objects.filter(id__in=refs).only("erased_at")
    return {ref: text for thread in threads for ref, text in read_texts(thread, refs[thread.id]).items()}


def _refusals(request: ReviewRequest) -> str:
    content = content_of(request)
    if content.fault:
        return "[erased]" if content.erased else f"[not shown: {content.fault}]"
    results = (plain(shown.value) for shown in content.policies)
    return "\n".join(f"{each['reason']} (version {each['version']})" for each in results if not each["allowed"])


def _account_names(events: Iterable[Event]) -> dict[str, str]:
    """By actor id. An account that a host site has deleted is left out."""
    keys = {event.data["account"].removeprefix("user:") for event in events}
    return {Actor.of(user).id: user.get_username() for user in accounts.everyone().filter(pk__in=keys)}


def _details(data: dict[str, Any]) -> str:
    hidden = ("page", "thread", "threads", "filters", "key", "manifest", "team")
    shown = {name: value for name, value in data.items() if name not in hidden} | data.get("filters", {})
    return ", ".join(f"{label(name)} {value}" for name, value in shown.items())
