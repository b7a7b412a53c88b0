from django.db import models

from workflow.models import Thread
from workflow.models.fields import DIGEST_LENGTH


class Hold(models.Model):
    """A legal hold. While this row exists, its thread is neither erased nor expired."""

    thread = models.OneToOneField(Thread, models.PROTECT, primary_key=True, related_name="hold")
    by_name = models.TextField()
    reason_ref = models.CharField(max_length=DIGEST_LENGTH)
    since = models.DateTimeField()
