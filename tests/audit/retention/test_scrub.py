"""Byte scans of SQLite's files, after rows have moved between pages."""

import random
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from uuid import UUID

import pytest
from django.core.management import call_command
from django.db import DatabaseError, connection, transaction
from django.db.models import F

from audit import scrub as scrub_module
from audit.scrub import schedule_scrub, scrub
from tests.harness import in_parallel
from workflow import sqlite
from workflow.models import Blob

pytestmark = [pytest.mark.sqlite, pytest.mark.django_db(transaction=True)]
CHAINS = 60


def body(chain, length):
    return b"zq%03dxj" % chain * length


def chains_in_files():
    # By another process: if this one opened and closed the file, it would lose its locks.
    path = sqlite.file_of(connection)
    files = subprocess.run(["cat", path, f"{path}-wal"], capture_output=True, check=True).stdout
    return {int(chain) for chain in re.findall(rb"zq(\d{3})xj", files)}


def fill(seed):
    """Rows that grow split their pages, and the longest spill into pages of their own."""
    chance = random.Random(seed)
    rows = [(chance.randrange(CHAINS), str(number)) for number in range(1500)]
    with transaction.atomic():
        Blob.objects.bulk_create(
            Blob(chain=UUID(int=chain), digest=digest, salt=b"", body=body(chain, 3)) for chain, digest in rows
        )
        for chain, digest in chance.sample(rows, 700):
            grown = body(chain, chance.choice([10, 30, 90, 90, 1500]))
            Blob.objects.filter(chain=UUID(int=chain), digest=digest).update(body=grown)


def erase(chains):
    with transaction.atomic():
        Blob.objects.filter(chain__in=[UUID(int=chain) for chain in chains]).delete()
        schedule_scrub()


def contents():
    with connection.cursor() as cursor:
        assert cursor.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return list(Blob.objects.order_by("chain", "digest").values_list())


def test_copies_that_secure_delete_misses_are_removed_and_nothing_else_changes():
    fill(seed=1)
    erase(range(30))
    assert sqlite.empty_wal(sqlite.file_of(connection), seconds=1)
    assert chains_in_files() & set(range(30)), "this test needs copies that secure_delete misses"
    before = contents()

    assert scrub()
    assert chains_in_files() == set(range(30, CHAINS))
    assert contents() == before

    # This connection had the old pages in its cache, and now writes to all of them.
    Blob.objects.update(salt=F("digest"))
    assert chains_in_files() == set(range(30, CHAINS))


def test_each_erasure_leaves_nothing_while_another_connection_writes():
    fill(seed=2)
    done = threading.Event()

    def erase_in_turn():
        try:
            for chain in range(12):
                erase([chain])
                assert scrub()
                assert min(chains_in_files()) == chain + 1
        finally:
            done.set()

    def write():
        chance = random.Random(3)
        while not done.wait(0.005):
            chain = chance.randrange(12, CHAINS)
            Blob.objects.filter(chain=UUID(int=chain)).update(body=body(chain, chance.randrange(1, 90)))

    assert in_parallel(erase_in_turn, write) == [None, None]
    assert all(set(re.findall(rb"\d{3}", row[-1])) == {b"%03d" % row[-4].int} for row in contents())


def test_upgrading_removes_what_was_deleted_without_secure_delete():
    call_command("migrate", "vidima_audit", "0001", verbosity=0)
    connection.cursor().execute("PRAGMA secure_delete = OFF")
    fill(seed=4)
    connection.close()
    call_command("migrate", verbosity=0)
    erase(range(CHAINS))
    assert scrub()
    assert chains_in_files() == set()


def test_a_damaged_page_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("CREATE TABLE t AS SELECT 'kept'")
    damaged = bytearray((tmp_path / "db").read_bytes())
    damaged[4096 + 5 : 4096 + 7] = (4096).to_bytes(2)  # the page now calls its one row unused
    (tmp_path / "db").write_bytes(damaged)
    with pytest.raises(DatabaseError, match="page 2"), connection.wrap_database_errors:
        scrub_module._zero_unused_bytes(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == damaged


def test_a_file_with_reserved_bytes_in_its_pages_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as database:
        database.execute("PRAGMA user_version = 1")
    reserved = bytearray((tmp_path / "db").read_bytes())
    reserved[20], reserved[105:107] = 8, (4096 - 8).to_bytes(2)  # as SQLite's checksum extension sets it
    reserved[2000] = 1
    (tmp_path / "db").write_bytes(reserved)
    with pytest.raises(sqlite3.NotSupportedError):
        scrub_module._zero_unused_bytes(tmp_path / "db")
    assert (tmp_path / "db").read_bytes() == reserved


@pytest.mark.parametrize(("page_size", "auto_vacuum"), [(512, "FULL"), (65536, "NONE")])
def test_other_page_layouts_stay_intact_and_the_process_keeps_its_locks(tmp_path, page_size, auto_vacuum):
    path = tmp_path / "db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(f"""
            PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = {auto_vacuum}; PRAGMA journal_mode = WAL;
            PRAGMA secure_delete = OFF;
            CREATE TABLE emptied AS SELECT 'to be removed' AS v;
            CREATE TABLE t (k PRIMARY KEY, v) WITHOUT ROWID;
            WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 900)
            INSERT INTO t SELECT i * 37 % 901, randomblob(i) FROM n;
            DELETE FROM t WHERE k % 3 = 0; DELETE FROM emptied;
        """)
        before = database.execute("SELECT * FROM t").fetchall()
        assert scrub_module._zero_unused_bytes(path)

        # Leaving WAL mode needs an exclusive lock, which this connection's shared lock must still prevent.
        leave_wal = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('PRAGMA journal_mode=DELETE')"
        assert b"locked" in subprocess.run([sys.executable, "-c", leave_wal, path], capture_output=True).stderr
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert database.execute("SELECT * FROM t").fetchall() == before
    assert b"to be removed" not in path.read_bytes()
