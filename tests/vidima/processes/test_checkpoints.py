"""On a version of SQLite with the WAL-reset bug, no checkpoint may run beside a writer."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from django.db import connection, transaction

from tests.harness import in_parallel
from workflow import sqlite
from workflow.models import Blob


def test_the_versions_with_the_bug_are_the_published_ones():
    affected = [(3, 40, 1), (3, 44, 5), (3, 45, 0), (3, 46, 1), (3, 50, 6), (3, 51, 0), (3, 51, 2)]
    fixed = [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 53, 0)]
    assert list(filter(sqlite.has_wal_reset_bug, affected + fixed)) == affected


@pytest.mark.sqlite
def test_checkpoints_keep_the_log_short_and_hold_the_write_lock(transactional_db, monkeypatch):
    could_write, copy_wal = [], sqlite.copy_wal

    def watched(path):
        with closing(sqlite3.connect(path, timeout=0)) as other:
            try:
                other.execute("BEGIN IMMEDIATE")
                could_write.append(True)
            except sqlite3.OperationalError:
                could_write.append(False)
        return copy_wal(path)

    def write(writer, count):
        for number in range(count):
            with transaction.atomic():
                Blob.objects.create(chain=writer, digest=str(number), salt=b"", body=bytes(50_000))

    monkeypatch.setattr(sqlite, "has_wal_reset_bug", lambda _: True)
    monkeypatch.setattr(sqlite, "WAL_BYTES", 200_000)
    monkeypatch.setattr(sqlite, "copy_wal", watched)
    connection.close()
    assert in_parallel(lambda: write(1, 30), lambda: write(2, 30)) == [None, None]
    write(3, 30)

    assert set(could_write) == {False}
    assert Path(f"{sqlite.file_of(connection)}-wal").stat().st_size < 2 * sqlite.WAL_BYTES
    assert Blob.objects.count() == 90
    with connection.cursor() as cursor:
        assert cursor.execute("PRAGMA wal_autocheckpoint").fetchone() == (0,)
        assert cursor.execute("PRAGMA integrity_check").fetchone() == ("ok",)
    connection.close()
