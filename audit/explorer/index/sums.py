"""Adding to the daily sums, and taking away from them."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from django.db import models

from audit.models.index import DailyCost, DailyPath

FILED_BY = ("day", "flow", "version", "status")


@dataclass(frozen=True)
class Sums:
    table: type[models.Model]
    keys: tuple[str, ...]
    amounts: tuple[str, ...]

    def total(self, plus: Iterable[Any], minus: Iterable[Any] = ()) -> list[dict[str, Any]]:
        """One row for each key that does not come to nothing."""
        totals: defaultdict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
        for sign, rows in ((1, plus), (-1, minus)):
            for row in rows:
                totals[self._key(row)].update({name: sign * getattr(row, name) for name in self.amounts})
        return [
            dict(zip(self.keys, key, strict=True), **amounts)
            for key, amounts in totals.items()
            if any(amounts.values())
        ]

    def shift(self, plus: list[Any], minus: list[Any]) -> None:
        """The caller holds the index's lock."""
        stored = self.table._default_manager
        keys = {self._key(row) for row in (*plus, *minus)}
        nearby = stored.filter(day__in={key[0] for key in keys}, flow__in={key[1] for key in keys})
        touched = [row for row in nearby if self._key(row) in keys]
        stored.filter(pk__in=[row.pk for row in touched]).delete()
        stored.bulk_create(self.table(**row) for row in self.total([*touched, *plus], minus))

    def _key(self, row: Any) -> tuple[Any, ...]:
        return tuple(getattr(row, name) for name in self.keys)


COSTS = Sums(
    DailyCost,
    (*FILED_BY, "node", "model", "prompt", "stand_in", "purpose"),
    ("calls", "cost_nanos", "unpriced_calls", "input_tokens", "output_tokens"),
)
PATHS = Sums(DailyPath, (*FILED_BY, "path"), ("threads", "cost_nanos", "unpriced_calls"))
