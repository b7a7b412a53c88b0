"""Review requests, decisions, effects of unknown outcome, notices and account state.

Requests, decisions and unknown outcomes are derived from the event chain, which is the record.
"""

import uuid
from datetime import datetime, timedelta
from typing import Self

from django.conf import settings
from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models

from workflow.caching import cached_property
from workflow.machine.enums import Actor
from workflow.machine.manifest import Manifest, Origin
from workflow.models import Thread
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.store import clock
from workflow.store.outbox import OutboxRow
from workflow.web.permissions import describe_sign_in

OPEN = "open"
WITHDRAWN = "withdrawn"

_IS_OPEN = models.Q(status=OPEN)
_IS_UNAPPROVABLE = models.Q(status=OPEN, unapprovable_since__isnull=False)


class Closure(models.Model):
    """An account that is closed or once was, or whose provider has ended its sign-ins."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    is_closed = models.BooleanField()  # as last recorded; a host site may have changed the account since
    ended_at = models.DateTimeField()  # sessions and tokens from before this are void


class Identity(models.Model):
    """An account's identity at an OpenID provider, and when the provider last confirmed it."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    issuer = models.TextField()
    subject = models.TextField()
    grant = models.TextField(default="")  # the provider's tokens, encrypted; empty if there are none to ask with
    confirmed_at = models.DateTimeField(null=True)
    asked_at = models.DateTimeField(null=True)
    is_asking = models.BooleanField(default=False)  # one process at a time, as a refresh token may work only once


class AbsenceQuerySet(models.QuerySet["Absence"]):
    def current(self) -> Self:
        return self.filter(until__gt=clock.now())


class Absence(models.Model):
    """A reviewer's latest absence. The installation's chain has the record of each."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    cover = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    until = models.DateTimeField()

    objects = AbsenceQuerySet.as_manager()


class ReviewRequestQuerySet(models.QuerySet["ReviewRequest"]):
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

    def unapprovable(self) -> Self:
        return self.filter(_IS_UNAPPROVABLE)

    def unclaimed(self) -> Self:
        return self.exclude(claimed_until__gt=clock.now())


class ReviewRequest(models.Model):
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
    changed_items = JSONText(null=True)  # as its final decision signed them, if that rejected or edited any

    rank = models.FloatField(default=0)  # lowest first: see review.ranking
    rises_at = models.DateTimeField(null=True)  # when it will be near expiry, until that has been acted on
    claimant = models.ForeignKey(settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+")
    claimed_until = models.DateTimeField(null=True)
    barred = models.TextField(default="")  # ids of actors who may not approve
    unapprovable_since = models.DateTimeField(null=True)  # when too few people were found who can approve it
    roster_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # of the people that it was checked against

    # From the manifest, for filters and sums.
    against_policy = models.BooleanField(default=False)
    spot_check = models.BooleanField(default=False)
    p_error = models.FloatField(null=True)  # null too for a subject that a person wrote
    manifest_data = JSONText()

    # Content, which is erased with the thread's content.
    summary = models.TextField(default="")
    search_text = models.TextField(default="")

    objects = ReviewRequestQuerySet.as_manager()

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
            models.Index(fields=["unapprovable_since"], condition=_IS_UNAPPROVABLE, name="vidima_request_unapprovable"),
        ]

    @property
    def is_open(self) -> bool:
        return self.status == OPEN

    @property
    def is_expiring(self) -> bool:
        return self.is_open and self.rank < 0

    @property
    def holder(self) -> AbstractBaseUser | None:
        """The user whose claim on it has not expired."""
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
    """In brackets, so that an id does not match part of a longer one."""
    return f"<{actor_id}>"


class Decision(models.Model):
    """One answer to a request. Under a quorum, approvals before the last are not final."""

    request = models.ForeignKey(ReviewRequest, models.CASCADE, related_name="decisions", db_index=False)
    seq = models.IntegerField()  # of the event that holds the signed statement
    outcome = models.TextField()
    final = models.BooleanField()
    actor = models.TextField()  # an Actor's id, which outlives the account
    actor_name = models.TextField()
    authenticated = models.TextField()  # as signed: "passkey", "policy", "token", or how the person signed in
    signed_in = models.TextField(default="")  # differs from that only where a passkey signed
    comment_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    decided_at = models.DateTimeField()

    class Meta:
        ordering = ["seq"]
        constraints = [
            models.UniqueConstraint(fields=["request", "seq"], name="vidima_one_decision_per_event"),
            models.UniqueConstraint(
                fields=["request"], condition=models.Q(final=True), name="vidima_one_final_decision_per_request"
            ),
        ]

    @property
    def signed_in_words(self) -> str:
        return describe_sign_in(self.signed_in)


class Prediction(models.Model):
    """A request at a gate that learns its risk: what was estimated, and what a person then found."""

    request = models.OneToOneField(ReviewRequest, models.CASCADE, primary_key=True)
    flow = models.TextField()
    gate = models.TextField()
    signals_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)  # null once the thread is erased
    p_error = models.FloatField(null=True)  # null where no fit gave one
    harm_usd = models.FloatField()
    review_usd = models.FloatField()
    weight = models.FloatField()  # the requests that it stands for: more than one for a spot check

    wrong = models.BooleanField(null=True)  # null, like the time, unless a person decided
    decided_at = models.DateTimeField(null=True)
    is_new = models.BooleanField(default=False)  # decided or erased since the gate's last fit

    class Meta:
        indexes = [
            models.Index(
                fields=["flow", "gate", "decided_at"],
                condition=models.Q(decided_at__isnull=False),
                name="vidima_prediction_decided",
            ),
            models.Index(fields=["flow", "gate"], condition=models.Q(is_new=True), name="vidima_prediction_new"),
        ]


class Notice(models.Model):
    """Something to tell a role or a person. It is written with its event, and later combined with others."""

    class Kind(models.TextChoices):
        EXPIRING = "expiring"
        HANDED_OVER = "handed_over"
        OPENED = "opened"
        UNAPPROVABLE = "unapprovable"
        UNKNOWN_EFFECT = "unknown_effect"

    kind = models.TextField()
    role = models.TextField()
    only_for = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+", db_index=False)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+")
    request = models.ForeignKey(ReviewRequest, models.CASCADE, null=True, related_name="+")
    bulk = models.BooleanField(default=False)
    created_at = models.DateTimeField()
    gathering = models.UUIDField(null=True)  # set only inside the transaction that turns it into mail


class Outgoing(OutboxRow):
    """Combined notices in the outbox. A row is deleted once it has been sent or given up on."""

    RETRY_STEP = timedelta(minutes=1)
    MAX_RETRY_DELAY = timedelta(minutes=15)
    GIVE_UP_AFTER = timedelta(days=3)

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    address = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    created_at = models.DateTimeField()

    class Meta:
        abstract = True

    def retry_delay(self) -> timedelta | None:
        if clock.now() - self.created_at > self.GIVE_UP_AFTER:
            return None
        return min(self.RETRY_STEP * self.tries, self.MAX_RETRY_DELAY)


class Mail(Outgoing):
    class Meta:
        indexes = [models.Index(fields=["due_at"], name="vidima_mail_due")]


class ChatMessage(Outgoing):
    """Its address is the digest of its channel's URL."""

    class Meta:
        indexes = [models.Index(fields=["due_at"], name="vidima_chat_due")]


class UnknownOutcomeQuerySet(models.QuerySet["UnknownOutcome"]):
    def waiting(self) -> Self:
        return self.filter(settled_at=None)


class UnknownOutcome(models.Model):
    """One occasion on which an effect's outcome was unknown. A rerun that is lost again gets another row."""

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

    objects = UnknownOutcomeQuerySet.as_manager()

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
        return describe_sign_in(self.authenticated)


class LateResult(models.Model):
    """A result that an effect's worker reported after its lease was revoked. It changed no state."""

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
    """A late success that contradicts an admin's answer. It stays active until an admin clears it with a reason."""

    doubt = models.ForeignKey(UnknownOutcome, models.CASCADE, related_name="alarms")
    seq = models.IntegerField()
    raised_at = models.DateTimeField()

    cleared_by_name = models.TextField(default="")
    reason_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    cleared_at = models.DateTimeField(null=True)

    objects = AlarmQuerySet.as_manager()

    class Meta:
        ordering = ["raised_at"]
