from django.conf import settings
from django.db import models


class Identity(models.Model):
    """Who an account is at an OpenID provider, and when the provider last confirmed that they may come in."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    issuer = models.TextField()
    subject = models.TextField()
    grant = models.TextField(default="")  # the provider's tokens, encrypted; empty if there are none to ask with
    confirmed_at = models.DateTimeField(null=True)
    asked_at = models.DateTimeField(null=True)
    is_asking = models.BooleanField(default=False)  # one process at a time, as a refresh token may work only once
