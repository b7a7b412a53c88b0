from django.db import models


class Day(models.Model):
    """The calls that a flow with a daily budget began on one day. Lock it after the thread, never before."""

    pk = models.CompositePrimaryKey("flow", "day")
    flow = models.TextField()
    day = models.TextField()  # in UTC, as 2026-01-31
    spent_nanos = models.BigIntegerField(default=0)
    reserved_nanos = models.BigIntegerField(default=0)  # by calls in flight
