from collections.abc import Sequence
from enum import StrEnum

from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.models.thread import Thread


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
    # These three come from content, and are cleared once all its threads are erased.
    name = models.TextField()  # of the file
    headings = JSONText(null=True)  # of its columns
    digest = models.CharField(max_length=DIGEST_LENGTH, null=True, unique=True)  # keyed, of its key and rows
    size = models.IntegerField()  # in rows, bad ones too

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
