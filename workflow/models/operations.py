"""Batches, bulk actions, schedules, daily totals, process heartbeats, and the records of restores."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum

from django.db import models

from workflow.definition.schedules import Timetable
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.models.threads import Thread
from workflow.signing.keys import keyed_hash
from workflow.teams import Scope

SILENT_AFTER = timedelta(seconds=35)  # a process with no heartbeat for this long counts as stopped


class Upload(models.Model):
    """A file that is being previewed. It is content, and is deleted when its batch starts or its time is up."""

    id = models.UUIDField(primary_key=True)  # its batch gets the same
    flow = models.TextField()
    name = models.TextField()
    body = models.BinaryField()
    by = models.TextField()  # an Actor's id
    created_at = models.DateTimeField()


class Batch(models.Model):
    """The threads that one file starts. Lock it before any thread, never after."""

    id = models.UUIDField(primary_key=True)
    flow = models.TextField()
    version = models.IntegerField()
    fingerprint = models.CharField(max_length=DIGEST_LENGTH)
    # These four come from content, and are cleared by erasure: the name with any thread, the others with the last.
    name = models.TextField()  # of the file
    headings = JSONText(null=True)  # of its columns
    digest = models.CharField(max_length=DIGEST_LENGTH, null=True, unique=True)  # keyed, of its key and rows
    key_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # keyed, of its key alone
    size = models.IntegerField()  # in rows, bad ones too
    input_defaults = JSONText(null=True)  # for each input that its flow had, a digest of the default, or null

    feeding = models.BooleanField(default=False, db_index=True)  # the sweeper has rows of it to start
    trouble = models.TextField(default="")  # why it cannot

    started_by = models.TextField()
    started_by_name = models.TextField()
    cancelled_by_name = models.TextField(default="")
    created_at = models.DateTimeField(db_index=True)
    fed_at = models.DateTimeField()  # when rows last started
    cancelled_at = models.DateTimeField(null=True)


class RowState(StrEnum):
    PENDING = "not_started"
    STARTED = "started"
    REPEATED = "already_started"  # its thread is that of an earlier batch
    BAD = "skipped"
    CANCELLED = "cancelled"


class RepeatChoice(StrEnum):
    """What to do with the rows that an earlier batch has started."""

    SKIP = "skip"
    START = "start"


class BatchRow(models.Model):
    pk = models.CompositePrimaryKey("batch", "line")
    batch = models.ForeignKey(Batch, models.CASCADE, related_name="rows", db_index=False)
    line = models.IntegerField()  # in the file
    state = models.TextField()
    thread = models.ForeignKey(Thread, models.SET_NULL, null=True, related_name="batch_rows")
    note = models.TextField(default="")  # why it was skipped, free of content
    # Content, kept only while an uploaded row is pending: {"format": 2, "keys": ..., "values": ...}.
    held = JSONText(null=True)
    # Content, for the results: {"cells": [text, or [text, number]], "problem": why it could not be read}.
    sent = JSONText(null=True)
    # Keyed, of its values. Empty for a bad row and after erasure; null where it has yet to be worked out.
    digest = models.CharField(max_length=DIGEST_LENGTH, null=True)
    repeat = models.TextField(default="")  # a RepeatChoice, if the row was a repeat when its file was sent

    class Meta:
        indexes = [
            models.Index(fields=["batch", "line"], condition=models.Q(state="not_started"), name="vidima_row_pending"),
            models.Index(fields=["digest"], name="vidima_row_digest"),
            models.Index(
                fields=["batch"], condition=models.Q(thread=None, sent__isnull=False), name="vidima_row_without_thread"
            ),
        ]


def save_rows(rows: Sequence[BatchRow], fields: list[str]) -> None:
    # An upsert, since bulk_update spells out a CASE for every row and column.
    BatchRow.objects.bulk_create(
        rows, batch_size=2_000, update_conflicts=True, unique_fields=["batch", "line"], update_fields=fields
    )


class StoredSchedule(models.Model):
    """A schedule that a flow declares. Lock it before any thread, and before the installation's chain."""

    pk = models.CompositePrimaryKey("flow", "name")
    flow = models.TextField()
    name = models.TextField()
    cron = models.TextField()
    tz = models.TextField()
    next_due = models.DateTimeField()  # the first due time that has no thread
    trouble = models.TextField(default="")  # why that thread could not be started
    failed_at = models.DateTimeField(null=True)
    paused_at = models.DateTimeField(null=True)
    paused_by_name = models.TextField(default="")

    @property
    def timetable(self) -> Timetable:
        return Timetable(self.cron, self.tz)


class Day(models.Model):
    """The cost of the calls that a flow and its children began on one day, under a daily budget.

    Lock it after the thread.
    """

    pk = models.CompositePrimaryKey("flow", "day")
    flow = models.TextField()
    day = models.TextField()  # in UTC, as 2026-01-31
    spent_nanos = models.BigIntegerField(default=0)
    reserved_nanos = models.BigIntegerField(default=0)  # by calls in flight


class KeyCheck(models.Model):
    """One row: the check value of the secret that the stored start and send keys were hashed with."""

    id = models.IntegerField(primary_key=True, default=1)
    value = models.CharField(max_length=DIGEST_LENGTH)


def check_value(secret: bytes) -> str:
    return keyed_hash(secret, "check")


class BulkAction(models.Model):
    """To retry or cancel many threads. It is deleted once that is done: the record is on each thread's chain."""

    id = models.BigAutoField(primary_key=True)
    verb = models.TextField()
    reason = models.TextField()  # content
    by = models.TextField()
    by_name = models.TextField()

    @staticmethod
    def visible_in(scope: Scope) -> models.Q:
        items = BulkActionItem._base_manager.filter(order=models.OuterRef("id"))
        return ~models.Q(models.Exists(items.exclude(thread__flow__in=scope.flows)))


class BulkActionItem(models.Model):
    """A thread that a bulk action has not processed yet. A later action replaces an earlier one."""

    thread = models.OneToOneField(Thread, models.CASCADE, primary_key=True, related_name="+")
    order = models.ForeignKey(BulkAction, models.CASCADE, related_name="items")


class Submission(models.Model):
    """A form that was posted lately. See `workflow.web.submissions`."""

    digest = models.CharField(primary_key=True, max_length=DIGEST_LENGTH)
    sent_at = models.DateTimeField(db_index=True)
    answer = models.TextField(default="")  # encrypted; empty while the view runs


class ProcessHeartbeat(models.Model):
    """The latest heartbeat of a worker or a sweeper. It is used only to report health."""

    pk = models.CompositePrimaryKey("role", "process")
    role = models.TextField()
    process = models.TextField()  # host and process id
    queues = JSONText(default=list)  # that a worker takes from
    reaches_broker = models.BooleanField()
    stalled = models.BooleanField(default=False)  # a worker has room, and receives none of the messages that wait
    seen_at = models.DateTimeField()

    @classmethod
    def alive(cls, now: datetime) -> models.QuerySet["ProcessHeartbeat"]:
        return cls.objects.filter(seen_at__gte=now - SILENT_AFTER)


class Outage(models.Model):
    """A model whose provider refused a call as busy, or could not be reached. See `workflow/store/outages.py`."""

    endpoint = models.TextField(primary_key=True)  # it holds no secret
    reason = models.TextField()  # of the last call that was refused
    since = models.DateTimeField()
    refused_at = models.DateTimeField()
    failing_since = models.DateTimeField(null=True)  # the first refusal after the last answer
    resume_at = models.DateTimeField()  # no call is sent before this
    permits = models.IntegerField(default=0)  # how many more calls may be sent
    probe_at = models.DateTimeField()  # from then on, calls may be sent although no permit is left
    release_at = models.DateTimeField()  # no other waiting branch is released before this
    last_turn = models.DateTimeField()  # when the last of the waiting branches looks again


class Permit(models.Model):
    """One use of a limit: waited for, offered, taken, or ended and still counted by a rate.

    It holds no content. Times are seconds since 1970, so that both databases can add to them.
    """

    id = models.BigAutoField(primary_key=True)
    counter = models.TextField()  # the limit's name, its kind, and the keyed hash of its key
    name = models.TextField()
    size = models.IntegerField()  # as the asking code defines the limit
    seconds = models.FloatField()  # for how long it counts after its job
    status = models.TextField()
    free_at = models.FloatField(null=True)  # null while it is waited for

    ticket = models.TextField()  # the permits of one ticket are taken together
    holder = models.TextField()
    is_spare = models.BooleanField()  # taken with a claim, for a call that the job will make
    thread_id = models.UUIDField()
    path = models.TextField()
    place = models.TextField()
    since = models.FloatField()
    turn = models.FloatField()  # the lowest in a line goes first

    class Meta:
        indexes = [
            models.Index(fields=["counter", "turn"], condition=models.Q(free_at=None), name="vidima_permit_line"),
            models.Index(fields=["counter"], condition=models.Q(free_at__isnull=False), name="vidima_permit_in_use"),
            models.Index(fields=["free_at"], condition=models.Q(free_at__isnull=False), name="vidima_permit_due"),
            models.Index(fields=["ticket"], name="vidima_permit_by_ticket"),
            models.Index(fields=["holder"], name="vidima_permit_by_holder"),
        ]


class Restore(models.Model):
    """A time when this database was found to be an earlier copy. Every effect is held until it is acknowledged."""

    found_at = models.DateTimeField()
    acknowledged = models.BooleanField(default=False)


class LostEffect(models.Model):
    """An effect that a mark says was started, and that this database has no record of."""

    hash = models.CharField(max_length=DIGEST_LENGTH, primary_key=True)  # of the lost `step.started` event
    restore = models.ForeignKey(Restore, models.CASCADE, related_name="lost_effects")
    thread_id = models.UUIDField()  # the thread may be lost too
    flow = models.TextField()
    node = models.TextField()
    key = models.TextField()  # its `ctx.key`
    started_at = models.DateTimeField()
    # Both are for a lost thread: a keyed hash of its start key or its inputs, and the later thread with the same.
    origin = models.CharField(max_length=DIGEST_LENGTH, null=True, db_index=True)
    repeated_by = models.UUIDField(null=True)


class DatabaseOids(models.Model):
    """One row: PostgreSQL's ids for this database and this table. Loading a dump gives them new ones."""

    id = models.IntegerField(primary_key=True, default=1)
    value = models.TextField()


class RiskFit(models.Model):
    """A fit of a gate that learns its risk. Requests cite its digest, so the row stays when its body is erased."""

    flow = models.TextField()
    gate = models.TextField()
    digest = models.CharField(max_length=DIGEST_LENGTH, unique=True)
    mac = models.CharField(max_length=DIGEST_LENGTH)
    body = models.TextField(null=True)  # content: a `Fit` as JSON
    decisions = models.IntegerField()  # that it was made from
    since = models.DateTimeField()  # the times of the first and the last of them
    until = models.DateTimeField()
    fitted_at = models.DateTimeField()

    class Meta:
        indexes = [
            models.Index(fields=["flow", "gate", "id"], name="vidima_fit_by_gate"),
            models.Index(fields=["flow", "gate", "until"], name="vidima_fit_by_decisions"),
        ]
