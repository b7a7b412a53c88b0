from django.db import models

from workflow.models.fields import JSONText
from workflow.models.thread import Thread


class Branch(models.Model):
    """Where one line of a thread's work stands. These rows are the queue: whatever is due is in this table."""

    pk = models.CompositePrimaryKey("thread", "path")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="branches", db_index=False)
    path = models.TextField()
    place = models.TextField()
    node = models.TextField()
    phase = models.TextField()
    task = models.TextField()
    step = models.IntegerField(null=True)  # number of this visit's newest step record
    worker = models.TextField(default="")
    due_at = models.DateTimeField(null=True)
    bulk = models.BooleanField(default=False)
    memory = JSONText()

    class Meta:
        indexes = [
            models.Index(
                fields=["phase", "bulk", "due_at"], condition=models.Q(due_at__isnull=False), name="vidima_branch_due"
            )
        ]
