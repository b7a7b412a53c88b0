"""How long an erasure holds up writers on SQLite, beside a `VACUUM` of the same file.

python -m benchmarks.erasure [MEGABYTES ...]
"""

import os
import random
import sys
import tempfile
import time
from statistics import median
from uuid import UUID

ROUNDS = 5
BLOBS_A_THREAD = 20


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(sizes):
    from django.db import connection, transaction

    from audit.scrub import schedule_scrub, scrub
    from workflow import sqlite
    from workflow.models import Blob

    chance, chains, path = random.Random(1), [], sqlite.file_of(connection)

    def add_threads(count):
        new = [UUID(int=chance.getrandbits(128)) for _ in range(count)]
        Blob.objects.bulk_create(
            Blob(chain=chain, digest=f"{number:064}", salt=bytes(16), body=chance.randbytes(chance.randrange(3000)))
            for number in range(BLOBS_A_THREAD)
            for chain in new
        )
        chains.extend(new)

    def erase(then):
        with transaction.atomic():
            Blob.objects.filter(chain=chains.pop(chance.randrange(len(chains)))).delete()
            schedule_scrub()
        return seconds(then)

    def vacuum():
        connection.cursor().execute("VACUUM")
        sqlite.empty_wal(path, seconds=5)

    for megabytes in sizes:
        while path.stat().st_size < megabytes * 1e6:
            add_threads(100)
        first = erase(scrub)
        ours = median(erase(scrub) for _ in range(ROUNDS))
        theirs = median(erase(vacuum) for _ in range(ROUNDS))
        print(
            f"{path.stat().st_size / 1e6:.0f} MB: VACUUM {theirs:.2f} s; scrubbing {ours:.2f} s, "
            f"{theirs / ours:.1f} times as fast; the first scrub after the file grew {first:.2f} s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.pop("DATABASE_URL", None)
        os.environ["VIDIMA_HOME"] = home

        from vidima.installation import open_site

        open_site()
        measure([int(size) for size in sys.argv[1:]] or [20, 200])
