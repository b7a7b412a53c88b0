"""How fast each account may call this web process. Counted in memory, so that a flood costs no writes."""

import threading
import time


class RateLimit:
    """A bucket for each caller, which holds a minute's allowance and refills evenly."""

    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def wait_for(self, caller: str, *, per_minute: int) -> float:
        """Take one call from the bucket and return 0, or return the seconds until there is one to take."""
        with self._lock:
            now = time.monotonic()
            owed = max(self._full_at.get(caller, now) - now, 0) + 60 / per_minute
            if owed > 60:
                return owed - 60
            self._full_at[caller] = now + owed
            return 0
