"""The engine's clock. It reads the database's time every 30 seconds, and adds the monotonic time since then."""

import time
from datetime import UTC, datetime, timedelta

from django.db import connection

REREAD_SECONDS = 30

shift = timedelta(0)  # tests move time with this
_reading: tuple[datetime, float] | None = None


def now() -> datetime:
    global _reading
    if _reading is None or time.monotonic() - _reading[1] > REREAD_SECONDS:
        if connection.vendor == "sqlite":
            return datetime.now(UTC) + shift  # an embedded database has this machine's clock
        with connection.cursor() as cursor:
            cursor.execute("SELECT clock_timestamp()")
            _reading = cursor.fetchone()[0], time.monotonic()
    return _reading[0] + timedelta(seconds=time.monotonic() - _reading[1]) + shift
