"""A flow's daily totals, in the database."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.db import connection
from django.db.models import F

from workflow.models.day import Day
from workflow.rules.days import DayTotal
from workflow.rules.spending import Crowded


@dataclass(frozen=True)
class StoredDays:
    flow: str

    def read(self, day: str) -> DayTotal:
        found = Day.objects.filter(flow=self.flow, day=day).values_list(*DayTotal._fields)
        return next((DayTotal(*row) for row in found), DayTotal(day))

    def lock(self, day: str) -> DayTotal:
        if not connection.in_atomic_block:
            raise Crowded  # a worker that was going by its memory of the thread then asks again, in a transaction
        row, _ = Day.objects.select_for_update().get_or_create(flow=self.flow, day=day)
        return DayTotal(day, row.spent_nanos, row.reserved_nanos)


def add_to_days(flow: str, charges: Iterable[DayTotal]) -> None:
    for day, spent, reserved in sorted(charges):
        totals = Day.objects.filter(flow=flow, day=day)
        totals.update(spent_nanos=F("spent_nanos") + spent, reserved_nanos=F("reserved_nanos") + reserved)
