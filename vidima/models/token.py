import uuid
from datetime import datetime

from django.conf import settings
from django.db import models

from workflow.models.fields import DIGEST_LENGTH


class Token(models.Model):
    """Lets a program act as an account, with whatever roles the account has at that moment."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    user = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="vidima_tokens")
    label = models.CharField(max_length=100, blank=True)
    digest = models.CharField(max_length=DIGEST_LENGTH, unique=True)  # the secret itself is kept nowhere
    password_fingerprint = models.CharField(max_length=DIGEST_LENGTH)  # of the account's, which it ends with
    last_four = models.CharField(max_length=4)
    created_at = models.DateTimeField()
    expires_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)

    def standing(self, now: datetime) -> str:
        if self.revoked_at:
            return "revoked"
        return "expired" if self.expires_at and self.expires_at <= now else "active"
