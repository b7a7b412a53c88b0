"""The threads that the filters choose, and the rows that add them up."""

from datetime import UTC, datetime, time
from functools import cached_property
from typing import Any

from django.db.models import Exists, OuterRef, QuerySet, Value

from audit.explorer.filters import Filters
from audit.explorer.index import tags
from audit.models.index import DailyCost, DailyPath, Path, ThreadCost, ThreadEntry, ThreadTag
from workflow.money import to_nanos

MOST_ADDED_UP = 5000  # threads, where the daily sums cannot answer and nobody has asked to wait

_FILED = {"flow": "flow", "version": "version", "status": "status", "since": "day__gte", "until": "day__lte"}
_BY_PATH = {"node", "edge", "path"}


class Selection:
    def __init__(self, filters: Filters, *, patient: bool = False) -> None:
        self.given, self.patient = filters.given, patient
        # A filter that cannot be read must not pass for one that was applied.
        self._filed: dict[str, Any] = {"pk__in": []} if filters.errors else {}
        self._filed |= {lookup: self.given[name] for name, lookup in _FILED.items() if name in self.given}

    def entries(self) -> QuerySet[ThreadEntry]:
        given = self.given
        entries = ThreadEntry.objects.filter(**self._filed, **self._on_paths)
        # The dates once more, in the terms of the indexes that lists are read by.
        if "since" in given:
            entries = entries.filter(created_at__gte=datetime.combine(given["since"], time.min, UTC))
        if "until" in given:
            entries = entries.filter(created_at__lte=datetime.combine(given["until"], time.max, UTC))
        if "min_cost" in given:
            entries = entries.filter(cost_nanos__gte=to_nanos(given["min_cost"]))
        if "max_cost" in given:  # an unknown price may be above any limit
            entries = entries.filter(cost_nanos__lte=to_nanos(given["max_cost"]), unpriced_calls=0)
        kinds = (tags.MODEL, tags.PROMPT, tags.REVIEWER, tags.HAD)
        wanted = [tags.tag(kind, given[kind]) for kind in kinds if kind in given]
        if "value" in given and "fact" in given:
            wanted.append(tags.fact_tag(given["fact"], given["value"]))
        for tag in wanted:
            entries = entries.filter(Exists(ThreadTag.objects.filter(thread_id=OuterRef("id"), tag=tag)))
        return entries

    def path_rows(self) -> QuerySet[Any] | None:
        """Rows with `path`, `threads`, `cost_nanos` and `unpriced_calls`. None if they would take long to add up."""
        if self.given.keys() <= _FILED.keys() | _BY_PATH:
            return DailyPath.objects.filter(**self._filed, **self._on_paths)
        return self.entries().annotate(threads=Value(1)) if self._may_add_up else None

    def cost_lines(self) -> QuerySet[Any] | None:
        """Rows like `CostLine`. None if they would take long to add up."""
        if self.given.keys() <= _FILED.keys():
            return DailyCost.objects.filter(**self._filed)
        return ThreadCost.objects.filter(thread_id__in=self.entries().values("id")) if self._may_add_up else None

    @cached_property
    def _may_add_up(self) -> bool:
        return self.patient or not self.entries()[MOST_ADDED_UP:].exists()

    @cached_property
    def _on_paths(self) -> dict[str, Any]:
        if not self.given.keys() & _BY_PATH:
            return {}
        paths = Path.objects.filter(**{name: self.given[name] for name in ("flow", "version") if name in self.given})
        if "path" in self.given:
            paths = paths.filter(id=self.given["path"])
        return {"path__in": [path.id for path in paths if self._passes(path)]}

    def _passes(self, path: Path) -> bool:
        nodes = {None, *(target for _, _, target, _ in path.edges)}
        edges = {None, *(" ".join(edge[:3]) for edge in path.edges)}
        return self.given.get("node") in nodes and self.given.get("edge") in edges
