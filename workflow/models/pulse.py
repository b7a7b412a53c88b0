from django.db import models

from workflow.models.fields import JSONText


class Pulse(models.Model):
    """The last word from a worker or a sweeper. Nothing depends on it but what people are told."""

    pk = models.CompositePrimaryKey("role", "process")
    role = models.TextField()
    process = models.TextField()  # host and process id
    queues = JSONText(default=list)  # that a worker takes from
    reaches_broker = models.BooleanField()
    seen_at = models.DateTimeField()
