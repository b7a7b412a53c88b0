"""Operations that start, read and control threads."""

from typing import Annotated, Any, Literal
from uuid import UUID

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import reverse
from ninja import Header, Query, Router
from ninja.responses import Status as WithStatus
from pydantic import BaseModel, Field, field_validator

from audit.search.index import catch_up
from audit.search.query import SECONDS_TO_CATCH_UP, matching, record_search
from audit.search.words import MAX_QUERY_LENGTH
from vidima.api.auth import Bearer, caller_of, may_still_read
from vidima.api.base import Body, Limit, Name, Page, Problem, Time, invalid, page_of
from vidima.api.files import BearerWithFiles, with_uploads
from workflow import actions, serializers
from workflow.actions import send_value
from workflow.errors import InvalidInput, Refused
from workflow.following import Follower
from workflow.machine.enums import MAX_COMMENT_LENGTH, Priority, PriorityName, Status, StepStatus
from workflow.models import Thread
from workflow.runtime.registry import flow_named
from workflow.store.queries import NoSuchThread
from workflow.web.event_stream import MEDIA_TYPE, event_stream
from workflow.web.pagination import PAGE_SIZE
from workflow.web.permissions import OPERATOR, THREAD_READERS, open_content


class Cost(BaseModel):
    usd: str | None = Field(description="Decimal text, or null if a model's price is unknown.")
    model_input_tokens: int
    model_output_tokens: int
    tool_calls: int


class Summary(BaseModel):
    id: UUID
    flow: str
    version: int
    status: Status
    reason: str = Field(description="Why it has that status, in a sentence.")
    outcome: Literal["approved", "rejected", "expired"] | None = Field(
        description="How its last gate ended. Null if it met none, or if that gate has not ended in one of these ways."
    )
    priority: PriorityName
    parent: UUID | None = Field(description="The thread that called it.")
    current_nodes: list[str]
    branch_path: list[str] = Field(description="The nodes visited so far.")
    facts: dict[str, Any]
    cost: Cost
    created_at: Time
    finished_at: Time | None


class Step(BaseModel):
    """One attempt at one visit of a node."""

    step_id: str
    node: str
    visit: int
    item: int | None = Field(description="Its index, inside a map.")
    attempt: int
    status: StepStatus
    reason: str
    trigger: str | None
    policy: str
    started_at: Time
    finished_at: Time | None
    input_ref: str
    output_ref: str | None
    error_ref: str | None
    prompt_version: str | None
    model: str | None
    tool_name: str | None
    tool_version: str | None
    idempotency_key: str | None
    cost: Cost


class Unread(BaseModel):
    """A value that was sent, and that no wait has taken."""

    wait: str
    value: Any = Field(description="Null once erased.")
    sent_by: str
    sent_at: Time


class Details(Summary):
    state: dict[str, Any] = Field(description="Every field that is set, inputs included. Empty once erased.")
    steps: list[Step] = Field(description="Oldest first.")
    unread: list[Unread] = Field(description="Oldest first.")
    children: list[UUID] = Field(description="The threads that it has called, oldest first.")
    total_cost: Cost = Field(description="Its own cost, with that of every thread below it.")


router = Router(tags=["Threads"])
operators, readers = Bearer(OPERATOR), Bearer(*THREAD_READERS)
senders = BearerWithFiles(OPERATOR)


class IdempotencyKey(BaseModel):
    key: str | None = Field(
        None,
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="Any ASCII text that identifies this call, so that it can be sent again safely.",
    )

    @field_validator("key")
    @classmethod
    def _is_ascii(cls, key: str | None) -> str | None:
        if key and not key.isascii():  # one key would then have several spellings, and act once for each
            raise ValueError("use only ASCII, since clients encode other characters in a header differently")
        return key


class Start(Body):
    flow: str = Field(description="Its newest version is started.")
    input: dict[str, Any] = Field({}, description="A value for each input; `GET /flows` has their schema.")
    priority: PriorityName = Field("normal", description="Workers take threads of higher priority first.")


class Why(Body):
    reason: str = Field("Asked for through the API.", pattern=r"\S", max_length=MAX_COMMENT_LENGTH)


class Value(Body):
    value: Any = Field(description="One item of the type that the wait's field holds.")


class Sent(BaseModel):
    is_new: bool = Field(description="False if this key had already sent this value.")
    thread: Summary


class ThreadFilter(BaseModel):
    flow: Name | None = None
    status: Status | None = None
    q: str = Field("", max_length=MAX_QUERY_LENGTH, description="Words that a thread must all have, or its short id.")
    after: UUID | None = Field(None, description="The id of the last thread of the page before.")
    limit: Limit = PAGE_SIZE


class StepFilter(BaseModel):
    after: Annotated[int, Field(ge=0, lt=2**31, description="The number of the last step of the page before.")] = 0
    limit: Limit = PAGE_SIZE


class EventFilter(BaseModel):
    after: str | None = Field(None, description="The `cursor` of the last event that you have.")


class LastEvent(BaseModel):
    after: str | None = Field(None, alias="Last-Event-ID", description="The same. It overrides `after`.")


_EVENT = {"type": "object", "properties": {field: {"type": "string"} for field in ("id", "event", "data")}}
_AS_EVENTS = {
    "responses": {
        200: {"content": {MEDIA_TYPE: {"schema": _EVENT}}},
        204: {"description": "The thread has ended, and has no later event.", "content": {}},
    }
}


@router.post("/threads", auth=senders, response={201: Summary, 200: Summary}, summary="Start a thread")
def start_thread(request: HttpRequest, response: HttpResponse, body: Start, header: Header[IdempotencyKey]) -> object:
    """A repeat with the same `Idempotency-Key` gets the first thread, with 200. With other inputs it gets 409.

    To send files, use `multipart/form-data`: this JSON in the part `body`, and each file in a part named as its input.
    """
    try:
        flow = flow_named(body.flow)
    except Refused as refusal:
        raise invalid({"flow": str(refusal)}) from None
    started = actions.start_thread(
        flow,
        with_uploads(request, body.input),
        by=caller_of(request).actor,
        key=header.key,
        priority=Priority.named(body.priority),
    )
    response["Location"] = reverse("vidima_api:get_thread", args=[started.id])
    return WithStatus(201 if started.is_new else 200, summary_of_start(request, started))


@router.get("/threads", auth=readers, response=Page[Summary], summary="List threads")
def list_threads(request: HttpRequest, query: Query[ThreadFilter]) -> object:
    """Newest first."""
    found = Thread.objects.filter(**query.model_dump(include={"flow", "status"}, exclude_none=True))
    if query.q:
        if not catch_up(seconds=SECONDS_TO_CATCH_UP):
            raise Problem(503, "The search index is behind, so threads could be missed.", headers={"Retry-After": "5"})
        found = matching(found, query.q)
    threads, following = page_of(request, found, ["-created_at", "-id"], after=query.after, limit=query.limit)
    if query.q:
        record_search(caller_of(request).actor, threads)
    elif threads:
        open_content(request, "list", threads=[str(thread.id) for thread in threads])
    return {"items": serializers.summaries_of(threads), "next": following}


@router.get("/threads/{uuid:thread_id}", auth=readers, response=Details, summary="Read a thread")
def get_thread(request: HttpRequest, thread_id: UUID) -> object:
    """Its summary, with its state, its steps and its unread values."""
    return serializers.details(read_thread(request, thread_id))


@router.get("/threads/{uuid:thread_id}/steps", auth=readers, response=Page[Step], summary="List a thread's steps")
def list_steps(request: HttpRequest, thread_id: UUID, query: Query[StepFilter]) -> object:
    """Oldest first."""
    thread = read_thread(request, thread_id)
    steps, following = page_of(request, thread.steps.all(), ["number"], after=query.after, limit=query.limit)
    return {"items": serializers.step_summaries(thread, steps), "next": following}


@router.get("/threads/{uuid:thread_id}/events", auth=readers, summary="Follow a thread", openapi_extra=_AS_EVENTS)
def follow_thread(
    request: HttpRequest, thread_id: UUID, query: Query[EventFilter], header: Header[LastEvent]
) -> HttpResponseBase:
    """Its events and streamed text, as server-sent events, from its beginning until it ends."""
    try:
        follower = Follower(thread_id, header.after or query.after or None)
    except NoSuchThread:
        raise
    except Refused as refusal:
        raise invalid({"Last-Event-ID" if header.after else "after": str(refusal)}) from None
    open_content(request, "api", thread=str(thread_id))
    return event_stream(follower, may_read=lambda: may_still_read(request, thread_id))


@router.post("/threads/{uuid:thread_id}/cancel", auth=operators, response=Summary, summary="Cancel a thread")
def cancel_thread(request: HttpRequest, thread_id: UUID, body: Why | None = None) -> object:
    """An effect that is under way is waited for, so the thread may still be running in the answer."""
    actions.cancel_thread(thread_id, by=caller_of(request).actor, reason=(body or Why()).reason)
    return _summary(request, thread_id)


@router.post("/threads/{uuid:thread_id}/retry", auth=operators, response=Summary, summary="Retry a failed thread")
def retry_thread(request: HttpRequest, thread_id: UUID, body: Why | None = None) -> object:
    """It continues from the step that failed."""
    actions.retry_thread(thread_id, by=caller_of(request).actor, reason=(body or Why()).reason)
    return _summary(request, thread_id)


@router.post("/threads/{uuid:thread_id}/waits/{wait}", auth=senders, response=Sent, summary="Send a value to a wait")
def send_to_wait(
    request: HttpRequest, thread_id: UUID, wait: str, body: Value, header: Header[IdempotencyKey]
) -> object:
    """A value that comes before the thread waits is kept for it. A key that sent another value gets 409."""
    try:
        is_new = send_value(
            thread_id,
            wait,
            with_uploads(request, {"value": body.value})["value"],
            by=caller_of(request).actor,
            key=header.key,
        )
    except InvalidInput as error:
        raise invalid({"value": "; ".join(error.problems.values())}) from None
    return {"is_new": is_new, "thread": _summary(request, thread_id)}


def read_thread(request: HttpRequest, thread_id: UUID) -> Thread:
    """As on the pages, the reading is recorded."""
    thread = serializers.get_thread(thread_id)
    open_content(request, "api", thread=str(thread_id))
    return thread


def summary_of_start(request: HttpRequest, started: actions.Started) -> dict[str, Any]:
    """A new thread holds just what the caller sent, so that is no reading."""
    return serializers.summary(serializers.get_thread(started.id)) if started.is_new else _summary(request, started.id)


def _summary(request: HttpRequest, thread_id: UUID) -> dict[str, Any]:
    return serializers.summary(read_thread(request, thread_id))
