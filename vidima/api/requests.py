"""Operations that read review requests, and decide those whose gate allows the API."""

from dataclasses import asdict
from typing import Any, Literal
from uuid import UUID

from django.http import HttpRequest
from ninja import Query, Router
from pydantic import BaseModel, Field, StrictInt

from review.actions import TOKEN, decide, gate_of
from review.effects import Fate, effects_of
from review.evidence import content_of, with_comments
from review.models import OPEN
from review.models import ReviewRequest as Row
from review.permissions import named_by_a_gate, visible_to
from vidima.api.auth import Bearer, caller_of
from vidima.api.base import Body, Limit, Name, Page, Problem, Time, page_of
from workflow.definition.stored_json import plain
from workflow.machine.enums import MAX_COMMENT_LENGTH
from workflow.machine.items import ItemChanges
from workflow.machine.manifest import Manifest
from workflow.signing.canonical import timestamp
from workflow.web.pagination import PAGE_SIZE
from workflow.web.permissions import REVIEWER, grants_in, record_reading

router = Router(tags=["Requests"], auth=Bearer(REVIEWER, also=named_by_a_gate))


class Request(BaseModel):
    """One opening of a gate."""

    id: UUID
    thread_id: UUID
    flow: str
    gate: str
    role: str
    status: str = Field(description="`open`, `withdrawn`, or the outcome that closed it.")
    allow_api: bool = Field(description="Whether a token may decide it.")
    manifest_digest: str
    opened_at: Time
    closed_at: Time | None


class Decision(BaseModel):
    outcome: str
    final: bool = Field(description="Under a quorum, approvals before the last are not.")
    by: str
    authenticated: str = Field(description="`token` for a decision made through the API.")
    comment: str
    decided_at: Time


class GivenUp(BaseModel):
    step: int
    call: Any
    by: str
    reason: str


class ChangedItems(BaseModel):
    rejected: list[int] = Field(description="Positions in the subject, from 0.")
    edited: dict[int, Any] = Field(description="By position, each edited item in full.")


class Effect(BaseModel):
    node: str
    description: str
    status: Fate


class Dossier(Request):
    title: str
    per_item: bool = Field(description="Whether an approval may reject or edit single items of the subject.")
    changed_items: ChangedItems | None = Field(description="Set if the decision that closed it did so.")
    effects: list[Effect] = Field(description="Once it is approved, what became of each effect that it unlocked.")
    manifest: Manifest
    subject: Any = Field(description="What is up for approval, as it was frozen when the gate opened.")
    evidence: dict[str, Any]
    inputs: dict[str, Any]
    warning: str | None = Field(description="Set where approving could repeat an effect whose outcome is unknown.")
    given_up: list[GivenUp] = Field(description="The earlier calls of the same tool that `warning` is about.")
    fault: str | None = Field(description="Why the content cannot be shown, if it was erased or altered.")
    decisions: list[Decision]


class Answer(Body):
    outcome: Literal["approved", "rejected", "changes"]
    manifest_digest: str = Field(description="That of the request as you read it. Any other is refused.")
    comment: str = Field(
        "", max_length=MAX_COMMENT_LENGTH, description="Needed to reject, to ask for changes, or to overrule policy."
    )
    reject_items: list[StrictInt] = Field(
        [], description="With an approval at a `per_item` gate: positions in the subject, from 0. Needs a comment."
    )
    edit_items: dict[int, Any] = Field({}, description="Likewise: by position, the members to change.")


class RequestFilter(BaseModel):
    status: Literal["open", "closed", "all"] = "open"
    flow: Name | None = None
    thread_id: UUID | None = None
    after: UUID | None = Field(None, description="The id of the last request of the page before.")
    limit: Limit = PAGE_SIZE


@router.get("/requests", response=Page[Request], summary="List requests")
def list_requests(request: HttpRequest, query: Query[RequestFilter]) -> object:
    """Those for the caller's roles, oldest first."""
    own = visible_to(request).prefetch_related("thread__definition")
    rows = own.filter(**query.model_dump(include={"flow", "thread_id"}, exclude_none=True))
    rows = {"open": rows.filter(status=OPEN), "closed": rows.exclude(status=OPEN), "all": rows}[query.status]
    found, following = page_of(request, rows, ["opened_at", "id"], after=query.after, limit=query.limit)
    return {"items": [_summary(row) for row in found], "next": following}


@router.get("/requests/{uuid:request_id}", response=Dossier, summary="Read a request")
def get_request(request: HttpRequest, request_id: UUID) -> object:
    """Everything that a decision on it covers."""
    return _details(request, _own(request, request_id))


@router.post("/requests/{uuid:request_id}/decisions", response=Dossier, summary="Decide a request")
def decide_request(request: HttpRequest, request_id: UUID, body: Answer) -> object:
    """Refused with 403 unless the gate has `allow_api=True`. The signed decision says that a token made it."""
    row = _own(request, request_id)
    answer = body.model_dump(exclude={"reject_items", "edit_items"})
    items = ItemChanges(body.reject_items, body.edit_items)
    decide(row, by=caller_of(request).user, authenticated=TOKEN, items=items, **answer)
    return _details(request, row)


def _own(request: HttpRequest, request_id: UUID) -> Row:
    row = Row.objects.select_related("thread__definition").filter(id=request_id).first()
    if row is None:
        raise Problem(404, f"There is no request {request_id}.")
    if row.role not in grants_in(request).roles_for(row.flow):
        raise Problem(403, f"This request is for the role {row.role}.")
    return row


def _summary(row: Row) -> dict[str, Any]:
    plain = ("id", "thread_id", "flow", "gate", "role", "status", "manifest_digest")
    return {
        **{name: getattr(row, name) for name in plain},
        "allow_api": row.thread.graph_at(seq=row.seq).gate(row.gate).allow_api,
        "opened_at": timestamp(row.opened_at),
        "closed_at": row.closed_at and timestamp(row.closed_at),
    }


def _details(request: HttpRequest, row: Row) -> dict[str, Any]:
    record_reading(request, "api", thread=str(row.thread_id))
    content = content_of(row)
    changed = row.changed_items and ChangedItems(
        rejected=row.changed_items["rejected"],
        edited={at: plain(content.item_changes.edited.get(at)) for at in row.changed_items["edited"]},
    )
    decisions = [
        Decision(
            outcome=decision.outcome,
            final=decision.final,
            by=decision.actor_name or decision.actor,
            authenticated=decision.authenticated,
            comment=comment,
            decided_at=timestamp(decision.decided_at),
        )
        for decision, comment in with_comments(row.thread, row.decisions.all())
    ]
    return {
        **_summary(row),
        "title": content.title,
        "per_item": gate_of(row).per_item,
        "changed_items": changed,
        "effects": [
            Effect(node=each.unlock.node, description=each.unlock.description, status=each.fate)
            for each in effects_of(row)
        ],
        "manifest": row.manifest,
        "subject": content.subject and plain(content.subject.value),
        "evidence": {shown.field: plain(shown.value) for shown in content.evidence},
        "inputs": {name: plain(value) for name, value in content.inputs},
        "warning": content.warning,
        "given_up": [plain(asdict(earlier)) for earlier in content.given_up],
        "fault": content.fault or None,
        "decisions": decisions,
    }
