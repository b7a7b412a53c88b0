import uuid

from django.db import models

from workflow.models.fields import JSONText


class Webhook(models.Model):
    """A URL that is told when threads wait or end."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    url = models.TextField()
    events = JSONText()  # a list of types
    flow = models.TextField(default="")  # empty for every flow
    paused = models.BooleanField(default=False)
    secret = models.TextField()  # encrypted, as is the old one
    old_secret = models.TextField(default="")
    old_secret_until = models.DateTimeField(null=True)
    created_at = models.DateTimeField()


class Message(models.Model):
    """The outbox: one event for one webhook, written in the transaction that wrote the event."""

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
    tries = models.IntegerField(default=0)  # since it was last put in the outbox
    due_at = models.DateTimeField(null=True)  # of the next try; during one, the end of its lease

    class Meta:
        indexes = [
            models.Index(fields=["webhook", "id"], name="vidima_message_log"),
            models.Index(
                fields=["webhook", "due_at"], condition=models.Q(due_at__isnull=False), name="vidima_message_due"
            ),
        ]


class Attempt(models.Model):
    """One line of the delivery log. What the receiver wrote back is never read."""

    message = models.ForeignKey(Message, models.CASCADE, related_name="attempts")
    started_at = models.DateTimeField()
    milliseconds = models.IntegerField()
    delivered = models.BooleanField()
    outcome = models.TextField()

    class Meta:
        ordering = ["id"]
