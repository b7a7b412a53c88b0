"""The outbox. A notice is written with its event; notices are then gathered into one mail for each person."""

import uuid

from django.conf import settings
from django.db import models

from review.models.request import Request
from workflow.models import Thread


class Notice(models.Model):
    class Kind(models.TextChoices):
        EXPIRING = "expiring"
        HANDED_OVER = "handed_over"
        OPENED = "opened"
        UNKNOWN_EFFECT = "unknown_effect"

    kind = models.TextField()
    role = models.TextField()
    only_for = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, null=True, related_name="+", db_index=False)
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="+")
    request = models.ForeignKey(Request, models.CASCADE, null=True, related_name="+")
    bulk = models.BooleanField(default=False)
    created_at = models.DateTimeField()
    gathering = models.UUIDField(null=True)  # set only inside the transaction that turns it into mail


class Mail(models.Model):
    """Deleted once a mail server has taken it."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    address = models.TextField()
    subject = models.TextField()
    body = models.TextField()
    attempts = models.IntegerField(default=0)
    created_at = models.DateTimeField()
    due_at = models.DateTimeField(db_index=True)
