"""What waits for an admin. These rows follow the event chain, which is the record."""

import uuid
from typing import Self

from django.db import models

from workflow.models import Thread
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.web.signing_in import in_words


class DoubtQuerySet(models.QuerySet["Doubt"]):
    def waiting(self) -> Self:
        return self.filter(settled_at=None)


class Doubt(models.Model):
    """One time that an effect's outcome was unknown. If it runs again and is lost again, that is another."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="doubts", db_index=False)
    seq = models.IntegerField()  # of its `effect.unknown` event
    step = models.IntegerField()
    node = models.TextField()
    place = models.TextField()
    key = models.TextField()
    approvals = JSONText(default=list)  # seq of each request that unlocked it
    opened_at = models.DateTimeField()

    probe = models.TextField(default="")  # "asked", or its last answer: "found", "nothing" or "error"
    probed_at = models.DateTimeField(null=True)
    probe_error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)

    answer = models.TextField(default="")
    actor = models.TextField(default="")
    actor_name = models.TextField(default="")
    authenticated = models.TextField(default="")
    reason_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    settled_at = models.DateTimeField(null=True)

    objects = DoubtQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["thread", "seq"], name="vidima_one_doubt_per_event"),
            models.UniqueConstraint(
                fields=["thread", "place"], condition=models.Q(settled_at=None), name="vidima_one_open_doubt_per_visit"
            ),
        ]
        indexes = [models.Index(fields=["settled_at", "opened_at"], name="vidima_doubt_by_time")]

    @property
    def is_open(self) -> bool:
        return self.settled_at is None

    @property
    def signed_in_words(self) -> str:
        return in_words(self.authenticated)


class LateResult(models.Model):
    """Word from the worker of an effect, after its attempt was taken away. It changed no state."""

    thread = models.ForeignKey(Thread, models.CASCADE, related_name="late_results", db_index=False)
    seq = models.IntegerField()
    step = models.IntegerField()
    place = models.TextField()
    succeeded = models.BooleanField()
    output_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    arrived_at = models.DateTimeField()

    class Meta:
        ordering = ["seq"]
        constraints = [models.UniqueConstraint(fields=["thread", "seq"], name="vidima_one_late_result_per_event")]


class AlarmQuerySet(models.QuerySet["Alarm"]):
    def sounding(self) -> Self:
        return self.filter(cleared_at=None)


class Alarm(models.Model):
    """A late success that contradicts an admin's answer. It sounds until an admin says what was done about it."""

    doubt = models.ForeignKey(Doubt, models.CASCADE, related_name="alarms")
    seq = models.IntegerField()
    raised_at = models.DateTimeField()

    cleared_by_name = models.TextField(default="")
    reason_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    cleared_at = models.DateTimeField(null=True)

    objects = AlarmQuerySet.as_manager()

    class Meta:
        ordering = ["raised_at"]
