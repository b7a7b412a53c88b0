from decimal import Decimal

from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.models.thread import Thread
from workflow.money import from_nanos


class Call(models.Model):
    """One model or tool call within an attempt. It is committed, with its reservation, before it goes out."""

    pk = models.CompositePrimaryKey("thread", "number")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="calls", db_index=False)
    number = models.IntegerField()
    step = models.IntegerField()
    kind = models.TextField()  # "model" or "tool"
    # Of the prompt or the tool.
    name = models.TextField()
    version = models.TextField()
    source_digest = models.TextField()

    model = models.TextField()  # the one asked for
    answered_by = models.TextField()
    stand_in = models.BooleanField(default=False)  # no real model, and a nominal price
    settings = JSONText(default=dict)
    price = JSONText(null=True)  # as it stood when the call was made

    status = models.TextField()
    reason = models.TextField()
    occurrence = models.IntegerField()  # among its attempt's equal requests, from 1
    reused_from = models.IntegerField(null=True)
    request_ref = models.CharField(max_length=DIGEST_LENGTH)
    reply_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    finish_reason = models.TextField()

    input_tokens = models.IntegerField(default=0)
    output_tokens = models.IntegerField(default=0)
    usage = JSONText(default=dict)  # parts of those two totals, such as cached tokens
    reserved_nanos = models.BigIntegerField(null=True)
    reserved_tokens = models.IntegerField(default=0)
    cost_nanos = models.BigIntegerField(null=True)  # null where the price is unknown
    estimated = models.BooleanField(default=False)
    budget_day = models.TextField(default="")  # the day whose budget it counts against, where its flow has one

    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)

    @property
    def cost_usd(self) -> Decimal | None:
        return None if self.cost_nanos is None else from_nanos(self.cost_nanos)
