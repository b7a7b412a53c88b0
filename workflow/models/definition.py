from functools import cached_property

from django.db import models

from workflow.definition.graph import Graph
from workflow.models.fields import DIGEST_LENGTH, JSONText


class Definition(models.Model):
    """One version of a flow as data, so that its threads can be decided and drawn without its code."""

    fingerprint = models.CharField(primary_key=True, max_length=DIGEST_LENGTH)
    flow = models.TextField()
    version = models.IntegerField()
    description = JSONText()
    layouts = JSONText(null=True)  # by field, what else decides how its stored values read; null until its code loads
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["flow", "version"], name="vidima_one_graph_per_version")]

    @cached_property
    def graph(self) -> Graph:
        return Graph.model_validate(self.description)


class Pause(models.Model):
    """While this row exists, no thread of the flow starts a step."""

    flow = models.TextField(primary_key=True)
    by_name = models.TextField()
    reason_ref = models.CharField(max_length=DIGEST_LENGTH)  # a blob of the installation's chain
    since = models.DateTimeField()
