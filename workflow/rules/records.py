"""Rows as the rules see them. Each has the fields of the model of the same name, which documents them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from workflow.rules.memory import Memory
from workflow.rules.words import Phase, Status, Task


@dataclass(slots=True, kw_only=True)
class Spend:
    cost_nanos: int = 0
    unpriced_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    tool_calls: int = 0


@dataclass(slots=True, kw_only=True)
class ThreadRecord(Spend):
    id: UUID
    definition_id: str
    flow: str
    version: int
    key_digest: str | None = None
    key_rank: int = 0
    input_digests: list[str] | None = None
    bulk: bool = False
    started_by: str
    started_by_name: str = ""
    input_ref: str = ""
    status: str = Status.RUNNING
    cause: str = ""
    reason: str = ""
    outcome: str | None = None
    ending: str = ""
    ending_cause: str = ""
    ending_reason: str = ""
    current_nodes: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    budget_nanos: int | None = None
    budget_tokens: int | None = None
    budget_tool_calls: int | None = None
    restored: bool = False
    step_count: int = 0
    call_count: int = 0
    seq: int = 0
    head: str = ""
    revision: int = 0
    created_at: datetime
    status_since: datetime
    updated_at: datetime
    finished_at: datetime | None = None
    erased_at: datetime | None = None


@dataclass(slots=True, kw_only=True)
class BranchRecord:
    thread_id: UUID
    path: str
    place: str
    node: str
    phase: str = Phase.QUEUED
    task: str = Task.ATTEMPT
    step: int | None = None
    worker: str = ""
    due_at: datetime | None = None
    bulk: bool = False
    memory: Memory


@dataclass(slots=True, kw_only=True)
class StepRecord(Spend):
    thread_id: UUID
    number: int
    node: str
    kind: str
    place: str
    visit: int
    item: int | None
    attempt: int
    status: str
    reason: str
    trigger: str
    policy: str
    source_digest: str
    worker: str
    taken_away: bool = False
    settled_as: str = ""
    output_ref: str | None = None
    error_ref: str | None = None
    prompt_version: str | None = None
    model: str | None = None
    tool_name: str | None = None
    tool_version: str | None = None
    started_at: datetime
    finished_at: datetime | None = None


@dataclass(slots=True, kw_only=True)
class CallRecord:
    thread_id: UUID
    number: int
    step: int
    kind: str
    name: str
    version: str
    source_digest: str = ""
    model: str = ""
    answered_by: str = ""
    stand_in: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    price: dict[str, Any] | None = None
    status: str
    reason: str = ""
    occurrence: int = 1
    reused_from: int | None = None
    request_ref: str
    reply_ref: str | None = None
    error_ref: str | None = None
    finish_reason: str = ""
    input_tokens: int = 0
    output_tokens: int = 0
    usage: dict[str, int] = field(default_factory=dict)
    reserved_nanos: int | None = 0
    reserved_tokens: int = 0
    cost_nanos: int | None = 0
    estimated: bool = False
    budget_day: str = ""
    started_at: datetime
    finished_at: datetime | None = None


@dataclass(slots=True, kw_only=True)
class DeliveryRecord:
    thread_id: UUID
    seq: int
    wait: str
    key_digest: str | None
    value_digests: list[str] | None = None
    patch_ref: str
    step: int | None = None


@dataclass(slots=True, kw_only=True, frozen=True)
class BlobRecord:
    chain: UUID
    digest: str
    salt: bytes
    body: bytes


@dataclass(slots=True, kw_only=True, frozen=True)
class EventRecord:
    chain: UUID
    seq: int
    kind: str
    at: datetime
    actor: str
    actor_name: str
    data: dict[str, Any]
    hash: str
