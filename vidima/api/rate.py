"""How fast each account may call the API. Counted in the database, so all web processes share the count."""

from typing import Any

from django.db.models.functions import Greatest

from vidima.models import RateBucket
from workflow.engine import clock

_SECOND = 1_000_000_000
_MINUTE = 60 * _SECOND


def take_call(user: Any, *, per_minute: int) -> float:
    """Take one call from the account's bucket and return 0, or return the seconds until there is one to take."""
    cost = _MINUTE // per_minute
    while True:
        bucket, _ = RateBucket.objects.get_or_create(user_id=user.pk)
        now = int(clock.now().timestamp() * _SECOND)
        latest = now + _MINUTE - cost  # a bucket that is full by then has a call in it now
        if bucket.full_at_nanos > latest:
            return (bucket.full_at_nanos - latest) / _SECOND  # a refused call costs no write
        # No row matches if another process has taken the last call since the read.
        with_a_call = RateBucket.objects.filter(pk=bucket.pk, full_at_nanos__lte=latest)
        if with_a_call.update(full_at_nanos=Greatest("full_at_nanos", now) + cost):
            return 0
