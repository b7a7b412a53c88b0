import uuid
from datetime import datetime
from functools import cached_property
from typing import Self

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models

from workflow.engine import clock
from workflow.models import Thread
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.rules.actors import Actor
from workflow.rules.manifest import Manifest, Origin

OPEN = "open"
WITHDRAWN = "withdrawn"

_IS_OPEN = models.Q(status=OPEN)


class RequestQuerySet(models.QuerySet["Request"]):
    def waiting(self) -> Self:
        return self.filter(_IS_OPEN)

    def closed(self) -> Self:
        return self.filter(closed_at__isnull=False)

    def expiring(self) -> Self:
        return self.filter(_IS_OPEN, rank__lt=0)

    def claimed_by(self, user: AbstractBaseUser) -> Self:
        return self.filter(_IS_OPEN, claimant=user.pk, claimed_until__gt=clock.now())

    def approvable_by(self, actor: Actor) -> Self:
        return self.exclude(barred__contains=_entry(actor.id))

    def unclaimed(self) -> Self:
        return self.exclude(claimed_until__gt=clock.now())


class Request(models.Model):
    """One opening of a gate. A loop that comes back to the gate makes another."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="requests", db_index=False)
    step = models.IntegerField()  # number of the gate's step record
    seq = models.IntegerField()  # of the event that opened it
    place = models.TextField(default="")
    follows = models.IntegerField(null=True)  # seq of the request that was sent back, edited or left to expire
    flow = models.TextField()
    gate = models.TextField()
    role = models.TextField()
    manifest_digest = models.CharField(max_length=DIGEST_LENGTH)

    status = models.TextField(default=OPEN)  # OPEN, WITHDRAWN, or the outcome of its final decision
    opened_at = models.DateTimeField()
    closed_at = models.DateTimeField(null=True)

    rank = models.FloatField(default=0)  # lowest first: see review.ranking
    rises_at = models.DateTimeField(null=True)  # when it will be near expiry, until that has been acted on
    claimant = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    claimed_until = models.DateTimeField(null=True)
    barred = models.TextField(default="")  # ids of actors who may not approve

    # From the manifest, for filters and sums.
    against_policy = models.BooleanField(default=False)
    spot_check = models.BooleanField(default=False)
    p_error = models.FloatField(null=True)  # null too for a subject that a person wrote
    manifest_data = JSONText()

    # Content, which goes when the thread's is erased.
    summary = models.TextField(default="")
    search_text = models.TextField(default="")

    objects = RequestQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["thread", "seq"], name="vidima_one_request_per_opening"),
            models.CheckConstraint(
                condition=models.Q(status=OPEN, closed_at=None) | (~_IS_OPEN & models.Q(closed_at__isnull=False)),
                name="vidima_request_closed_with_time",
            ),
        ]
        indexes = [
            models.Index(fields=["role", "rank", "id"], condition=_IS_OPEN, name="vidima_request_waiting"),
            # PostgreSQL reads several roles' requests in order only from an index that does not start with the role.
            models.Index(fields=["rank", "id", "role"], condition=_IS_OPEN, name="vidima_request_ranked"),
            models.Index(fields=["role", "closed_at"], name="vidima_request_closed"),
            models.Index(fields=["rises_at"], condition=models.Q(rises_at__isnull=False), name="vidima_request_rising"),
        ]

    @property
    def is_open(self) -> bool:
        return self.status == OPEN

    @property
    def is_expiring(self) -> bool:
        return self.is_open and self.rank < 0

    @property
    def holder(self) -> AbstractBaseUser | None:
        """Whoever has a claim on it that has not lapsed."""
        return self.claimant if self.is_open and self.claimed_until and self.claimed_until > clock.now() else None

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(self.manifest_data)

    @property
    def expires_at(self) -> datetime | None:
        return datetime.fromisoformat(self.manifest.expires_at) if self.manifest.expires_at else None

    @property
    def stand_in(self) -> bool:
        return any(origin.stand_in for origin in self.origins)

    @property
    def origins(self) -> list[Origin]:
        """The calls behind its subject and evidence."""
        return [origin for exhibit in (self.manifest.subject, *self.manifest.evidence) for origin in exhibit.origins]

    def bar(self, *actor_ids: str) -> None:
        self.barred += "".join(map(_entry, actor_ids))

    def bars(self, actor: Actor) -> bool:
        return _entry(actor.id) in self.barred


def _entry(actor_id: str) -> str:
    """In brackets, so that no id is found inside a longer one."""
    return f"<{actor_id}>"
