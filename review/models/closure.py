from django.conf import settings
from django.db import models


class Closure(models.Model):
    """An account that is closed or once was, or whose provider has ended its sign-ins."""

    user = models.OneToOneField(settings.AUTH_USER_MODEL, models.CASCADE, primary_key=True, related_name="+")
    is_closed = models.BooleanField()  # as last recorded, which a host site's own change can be ahead of
    ended_at = models.DateTimeField()  # sessions and tokens from before this are void
