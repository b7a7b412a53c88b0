from decimal import Decimal

from django.db import models

from workflow.money import from_nanos


class Spend(models.Model):
    """The sum of a step's or a thread's calls."""

    cost_nanos = models.BigIntegerField(default=0)  # of the calls that have a price
    unpriced_calls = models.IntegerField(default=0)
    input_tokens = models.BigIntegerField(default=0)
    output_tokens = models.BigIntegerField(default=0)
    tool_calls = models.IntegerField(default=0)

    class Meta:
        abstract = True

    @property
    def cost_usd(self) -> Decimal | None:
        """None where any call's price is unknown."""
        return None if self.unpriced_calls else from_nanos(self.cost_nanos)
