"""Tables of the API, tokens and webhooks."""

import uuid
from datetime import datetime, timedelta

from django.conf import settings
from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.store.outbox import OutboxRow
from workflow.teams import Scope, grant


class CacheEntry(models.Model):
    """The table of Django's database cache, in which all web processes count failed sign-ins together.

    A model, so that a migration makes it and nobody has to remember `createcachetable`.
    """

    cache_key = models.CharField(primary_key=True, max_length=255)
    value = models.TextField()
    expires = models.DateTimeField(db_index=True)

    class Meta:
        db_table = "vidima_cache"


class RateBucket(models.Model):
    """Holds a minute's allowance of an account's API calls, and refills evenly."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    full_at_nanos = models.BigIntegerField(default=0)  # since the epoch


class Token(models.Model):
    """Lets a program act as an account, with whatever roles the account has at that moment."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="vidima_tokens")
    label = models.CharField(max_length=100, blank=True)
    digest = models.CharField(max_length=DIGEST_LENGTH, unique=True)  # the secret itself is not stored
    password_fingerprint = models.CharField(max_length=DIGEST_LENGTH)  # a new password ends the token
    last_four = models.CharField(max_length=4)
    created_at = models.DateTimeField()
    expires_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)

    def standing(self, now: datetime) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= now else "active"


class Webhook(models.Model):
    """A URL that is told when threads wait or end."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    url = models.TextField()
    events = JSONText()  # a list of types
    flow = models.TextField(default="")  # or all flows of a team, as `@finance`; of no team, as ""; of all, as `@*`
    paused = models.BooleanField(default=False)
    secret = models.TextField()  # encrypted, as is the old one
    old_secret = models.TextField(default="")
    old_secret_until = models.DateTimeField(null=True)
    created_at = models.DateTimeField()

    @staticmethod
    def visible_in(scope: Scope) -> models.Q:
        return models.Q(flow__in=[*scope.flows, *(grant("", team) for team in scope.teams)])


class Message(OutboxRow):
    """The outbox: one event for one webhook, written in the transaction that wrote the event."""

    # About three days in all.
    RETRY_SECONDS = (5, 30, 120, 600, 1800, 7200, 18_000, 36_000, 86_400, 86_400)

    class Standing(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"

    # With a constraint, deleting a webhook could fail the commit of a thread that had just read it.
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="messages", db_constraint=False, db_index=False)
    public_id = models.TextField()  # the `webhook-id` header
    type = models.TextField()
    thread_id = models.UUIDField(null=True)
    body = models.TextField()
    created_at = models.DateTimeField(db_index=True)

    standing = models.TextField(default=Standing.PENDING)

    class Meta:
        indexes = [
            models.Index(fields=["webhook", "id"], name="vidima_message_log"),
            models.Index(
                fields=["webhook", "due_at"], condition=models.Q(due_at__isnull=False), name="vidima_message_due"
            ),
        ]

    def retry_delay(self) -> timedelta | None:
        return timedelta(seconds=self.RETRY_SECONDS[self.tries - 1]) if self.tries <= len(self.RETRY_SECONDS) else None


class Attempt(models.Model):
    """One line of the delivery log. The response's body is never read."""

    message = models.ForeignKey(Message, models.CASCADE, related_name="attempts")
    started_at = models.DateTimeField()
    milliseconds = models.IntegerField()
    delivered = models.BooleanField()
    outcome = models.TextField()

    class Meta:
        ordering = ["id"]
