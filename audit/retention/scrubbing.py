"""SQLite leaves deleted bytes in its file and its write-ahead log. Scrubbing rewrites one, empties the other."""

from django.db import connection

from audit.models import Unscrubbed

# Writers wait while the checkpoint does, so it must give up long before they would.
READERS_WAITED_FOR_MS = 5_000
STILL_IN_FILES = (
    "Something is reading the database, so its files still hold the deleted bytes. "
    "The sweeper, or `vidima retention run`, removes them once that has finished."
)


def owe_scrub() -> None:
    """Call in the transaction that deletes."""
    if connection.vendor == "sqlite":
        Unscrubbed.objects.create()


def scrub() -> bool:
    """False where a reader or an open transaction is in the way; the sweeper then tries again."""
    newest = Unscrubbed.objects.order_by("id").last()
    if newest is None or connection.vendor != "sqlite":
        return True
    if connection.in_atomic_block:
        return False
    with connection.cursor() as cursor:
        # `secure_delete` would be cheaper, but it misses the copies that a row leaves as it moves between pages.
        cursor.execute("VACUUM")
        (usual_wait,) = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute(f"PRAGMA busy_timeout = {READERS_WAITED_FOR_MS}")
        try:
            is_busy, *_ = cursor.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        finally:
            cursor.execute(f"PRAGMA busy_timeout = {usual_wait}")
    if not is_busy:
        Unscrubbed.objects.filter(id__lte=newest.id).delete()
    return not is_busy
