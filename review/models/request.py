import uuid
from functools import cached_property
from typing import Self

from django.db import models

from workflow.models import Thread
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.rules.manifest import Manifest

OPEN = "open"
WITHDRAWN = "withdrawn"


class RequestQuerySet(models.QuerySet["Request"]):
    def waiting(self) -> Self:
        return self.filter(status=OPEN)


class Request(models.Model):
    """One opening of a gate. A loop that comes back to the gate makes another."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="requests", db_index=False)
    step = models.IntegerField()  # number of the gate's step record
    seq = models.IntegerField()  # of the event that opened it
    flow = models.TextField()
    gate = models.TextField()
    role = models.TextField()
    manifest_data = JSONText()
    manifest_digest = models.CharField(max_length=DIGEST_LENGTH)

    status = models.TextField(default=OPEN)  # OPEN, WITHDRAWN, or the outcome of its final decision
    opened_at = models.DateTimeField()
    closed_at = models.DateTimeField(null=True)

    objects = RequestQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["thread", "seq"], name="vidima_one_request_per_opening"),
            models.CheckConstraint(
                condition=models.Q(status=OPEN, closed_at=None)
                | (~models.Q(status=OPEN) & models.Q(closed_at__isnull=False)),
                name="vidima_request_closed_with_time",
            ),
        ]
        indexes = [
            models.Index(fields=["role", "opened_at"], condition=models.Q(status=OPEN), name="vidima_request_waiting"),
            models.Index(fields=["role", "closed_at"], name="vidima_request_closed"),
        ]

    @property
    def is_open(self) -> bool:
        return self.status == OPEN

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(self.manifest_data)

    @property
    def stand_in(self) -> bool:
        exhibits = (self.manifest.subject, *self.manifest.evidence)
        return any(origin.stand_in for exhibit in exhibits for origin in exhibit.origins)
