from django.db import models

from workflow.models.fields import JSONText


class Verification(models.Model):
    """One check of the whole database. One that was asked for on the page waits here for a sweeper."""

    by_name = models.TextField()
    asked_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    fault = models.TextField(default="")  # the first thing wrong
    counts = JSONText(default=dict)  # of what was checked

    class Meta:
        indexes = [models.Index(fields=["id"], condition=models.Q(started_at=None), name="vidima_verification_waiting")]
