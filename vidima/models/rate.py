from django.conf import settings
from django.db import models


class RateBucket(models.Model):
    """Holds a minute's allowance of an account's API calls, and refills evenly."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    full_at_nanos = models.BigIntegerField(default=0)  # since the epoch
