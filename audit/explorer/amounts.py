"""A sum of calls, with retries, lost calls and unknown prices kept apart."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from django.db.models import QuerySet, Sum

from audit.explorer.index import tags

Key = TypeVar("Key", bound=Hashable)
Row = dict[str, Any]


@dataclass
class Amount:
    first: int = 0  # nano-dollars, as are the next two
    retry: int = 0
    lost: int = 0
    calls: int = 0
    unpriced: int = 0  # calls
    tokens_in: int = 0
    tokens_out: int = 0
    stand_in: bool = False

    @property
    def total(self) -> int:
        return self.first + self.retry + self.lost

    @property
    def parts(self) -> list[tuple[str, int]]:
        return [(tags.FIRST, self.first), (tags.RETRY, self.retry), (tags.LOST, self.lost)]

    def add(self, row: Row) -> None:
        setattr(self, row["purpose"], getattr(self, row["purpose"]) + row["nanos"])
        self.calls += row["count"]
        self.unpriced += row["unpriced"]
        self.tokens_in += row["tokens_in"]
        self.tokens_out += row["tokens_out"]
        self.stand_in |= row["stand_in"]


def grouped(lines: QuerySet[Any], *keys: str) -> list[Row]:
    sums = lines.values(*keys, "purpose", "stand_in").annotate(
        nanos=Sum("cost_nanos"),
        count=Sum("calls"),
        unpriced=Sum("unpriced_calls"),
        tokens_in=Sum("input_tokens"),
        tokens_out=Sum("output_tokens"),
    )
    return list(sums)


def amounts(rows: Iterable[Row], key: Callable[[Row], Key]) -> defaultdict[Key, Amount]:
    found: defaultdict[Key, Amount] = defaultdict(Amount)
    for row in rows:
        found[key(row)].add(row)
    return found


def total(rows: Iterable[Row]) -> Amount:
    return amounts(rows, lambda row: None)[None]
