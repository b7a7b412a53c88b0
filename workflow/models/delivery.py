from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.models.thread import Thread


class Delivery(models.Model):
    """A value sent to one of a thread's waits."""

    pk = models.CompositePrimaryKey("thread", "seq")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="deliveries", db_index=False)
    seq = models.IntegerField()  # of the event that recorded it
    wait = models.TextField()
    key_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # a keyed hash
    value_digests = JSONText(null=True)  # tell whether a send with the same key has the same value
    patch_ref = models.CharField(max_length=DIGEST_LENGTH)
    step = models.IntegerField(null=True)  # the step that took it; null while it is kept

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["thread", "wait", "key_digest"], name="vidima_one_delivery_per_key")
        ]
