"""Rows into the records that the rules work on."""

import dataclasses
from collections.abc import Collection
from typing import Any, TypeVar
from uuid import UUID

from django.db import connection
from django.db.models import QuerySet

from workflow.engine import content
from workflow.engine.days import StoredDays
from workflow.engine.definitions import graph_with
from workflow.engine.tables import select
from workflow.errors import Refused
from workflow.models import Branch, Call, Delivery, Event, Pause, Step, Thread
from workflow.rules.memory import Memory
from workflow.rules.records import BranchRecord, CallRecord, DeliveryRecord, EventRecord, StepRecord, ThreadRecord
from workflow.rules.run import Run
from workflow.signing.keys import keyring

R = TypeVar("R")


class NoSuchThread(Refused):
    def __init__(self, thread_id: object) -> None:
        super().__init__(f"There is no thread {thread_id}.")


def thread_uuid(thread_id: UUID | str) -> UUID:
    try:
        return UUID(str(thread_id))
    except ValueError:
        raise NoSuchThread(thread_id) from None


def field_names(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record)]


def records(record: type[R], rows: QuerySet[Any]) -> list[R]:
    return [record(**row) for row in rows.values(*field_names(record))]


def read_run(thread_id: UUID, *, lock: bool) -> Run:
    """With `lock`, the thread stays as read until the transaction ends. Without, its revision tells at the write."""
    # SQLite locks the whole database when a transaction begins.
    locking = " FOR NO KEY UPDATE" if lock and connection.features.has_select_for_update else ""
    found = select(Thread, f"id = %s{locking}", thread_id)
    if not found:
        raise NoSuchThread(thread_id)
    thread = ThreadRecord(**found[0])
    branches = {
        row["path"]: BranchRecord(**{**row, "memory": Memory.model_validate(row["memory"])})
        for row in select(Branch, "thread_id = %s", thread_id)
    }
    graph, archive = graph_with(thread.definition_id), StoredArchive(thread_id)
    return Run(graph, thread, branches, archive, keyring, paused=is_paused(thread.flow), days=StoredDays(thread.flow))


def is_paused(flow: str) -> bool:
    return bool(select(Pause, "flow = %s", flow))


@dataclasses.dataclass(frozen=True)
class StoredArchive:
    thread_id: UUID

    def step(self, number: int) -> StepRecord:
        return StepRecord(**select(Step, "thread_id = %s AND number = %s", self.thread_id, number)[0])

    def given_up(self) -> list[StepRecord]:
        rows = select(Step, "thread_id = %s AND settled_as = 'give_up' ORDER BY number", self.thread_id)
        return [StepRecord(**row) for row in rows]

    def call(self, number: int) -> CallRecord:
        return CallRecord(**select(Call, "thread_id = %s AND number = %s", self.thread_id, number)[0])

    def open_calls(self) -> list[CallRecord]:
        return [CallRecord(**row) for row in select(Call, "thread_id = %s AND status = 'running'", self.thread_id)]

    def deliveries(self, wait: str) -> list[DeliveryRecord]:
        rows = select(Delivery, "thread_id = %s AND wait = %s ORDER BY seq", self.thread_id, wait)
        return [DeliveryRecord(**row) for row in rows]

    def events(self, kinds: Collection[str]) -> list[EventRecord]:
        return records(EventRecord, Event.objects.filter(chain=self.thread_id, kind__in=kinds).order_by("seq"))

    def blob(self, digest: str) -> bytes:
        return content.read(self.thread_id, digest)
