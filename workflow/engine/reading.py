"""Rows into the records that the rules work on."""

import dataclasses
from typing import Any, TypeVar
from uuid import UUID

from django.db.models import Exists, OuterRef, QuerySet

from workflow.engine.definitions import graph_with
from workflow.errors import Refused
from workflow.models import Branch, Call, Delivery, Pause, Step, Thread
from workflow.rules.memory import Memory
from workflow.rules.records import BranchRecord, CallRecord, DeliveryRecord, StepRecord, ThreadRecord
from workflow.rules.run import Run
from workflow.rules.words import CallStatus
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


def lock_run(thread_id: UUID) -> Run:
    """Lock a thread until the transaction ends, and read it."""
    threads = Thread.objects.select_for_update().filter(pk=thread_id)
    paused = Exists(Pause.objects.filter(flow=OuterRef("flow")))
    found = list(threads.values(*field_names(ThreadRecord), paused=paused))
    if not found:
        raise NoSuchThread(thread_id)
    is_paused, thread = found[0].pop("paused"), ThreadRecord(**found[0])
    branches = records(BranchRecord, Branch.objects.filter(thread_id=thread_id))
    for branch in branches:
        branch.memory = Memory.model_validate(branch.memory)
    by_path = {branch.path: branch for branch in branches}
    return Run(graph_with(thread.definition_id), thread, by_path, StoredArchive(thread_id), keyring, paused=is_paused)


@dataclasses.dataclass(frozen=True)
class StoredArchive:
    thread_id: UUID

    def step(self, number: int) -> StepRecord:
        return records(StepRecord, Step.objects.filter(thread_id=self.thread_id, number=number))[0]

    def call(self, number: int) -> CallRecord:
        return records(CallRecord, Call.objects.filter(thread_id=self.thread_id, number=number))[0]

    def open_calls(self) -> list[CallRecord]:
        return records(CallRecord, Call.objects.filter(thread_id=self.thread_id, status=CallStatus.RUNNING))

    def deliveries(self, wait: str) -> list[DeliveryRecord]:
        return records(DeliveryRecord, Delivery.objects.filter(thread_id=self.thread_id, wait=wait).order_by("seq"))
