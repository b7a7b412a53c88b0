"""A flow's schedule: a cron expression in a time zone, and the inputs of the thread that each due time starts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from workflow.coroutines import awaited

CRON_FIELDS = 5


@dataclass(frozen=True)
class Timetable:
    cron: str
    tz: str

    def after(self, moment: datetime) -> datetime:
        """The first due time after `moment`, in UTC.

        Not in the zone, where Python compares the two passes through a repeated hour as equal.
        """
        times = (due.astimezone(UTC) for due in CronSim(self.cron, moment.astimezone(ZoneInfo(self.tz))))
        # From the second pass through a repeated hour, cronsim may first offer a time of the first pass.
        return next(due for due in times if due > moment)

    def in_words(self) -> str:
        return CronSim(self.cron, datetime.now(UTC)).explain()

    def problem(self) -> str | None:
        if not isinstance(self.cron, str) or len(self.cron.split()) != CRON_FIELDS:
            return f'{self.cron!r} is not a cron expression with five fields, such as "0 2 * * *"'
        try:
            ZoneInfo(self.tz)
        except (OSError, TypeError, ValueError, ZoneInfoNotFoundError):
            return f'{self.tz!r} is not a time zone, such as "Europe/Berlin" or "UTC"'
        try:
            first = next(CronSim(self.cron, datetime.now(UTC)), None)
        except CronSimError as error:
            return f"{self.cron!r} is not a cron expression ({str(error).lower()})"
        return None if first else f"{self.cron!r} is never due"


@dataclass(frozen=True)
class Schedule:
    name: str
    timetable: Timetable
    _inputs: Callable[[datetime], Mapping[str, object]] | None
    _when: Callable[[datetime], bool] | None

    def next_after(self, moment: datetime) -> datetime:
        """The first due time after `moment`, in the schedule's zone."""
        return self._in_zone(self.timetable.after(moment))

    def when(self, due: datetime) -> bool:
        """Whether this due time starts a thread."""
        if self._when is None:
            return True
        answer = awaited(self._when(self._in_zone(due)))
        if not isinstance(answer, bool):  # a missing `return` must not skip every due time
            raise TypeError(f"`when` of the schedule {self.name} must return True or False.")
        return answer

    def inputs(self, due: datetime) -> Mapping[str, object]:
        """The inputs of the thread for this due time."""
        values: Mapping[str, object] = awaited(self._inputs(self._in_zone(due))) if self._inputs else {}
        return dict(values)

    def _in_zone(self, moment: datetime) -> datetime:
        return moment.astimezone(ZoneInfo(self.timetable.tz))
