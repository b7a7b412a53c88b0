"""Write this release's folder: `python -m tests.releases.make`. A folder whose release is out is never made again.

To try it out, name another folder to write.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import tempfile
import tomllib
import traceback
from contextlib import closing
from pathlib import Path
from unittest.mock import patch
from zipfile import ZipFile

from tests.dumps import dump_of
from tests.releases import surface
from tests.releases.acts import approve, command

HERE = Path(__file__).resolve().parent
FLOWS = ("flow.py", "orders.py")
WARNING = "A TEST KEY. It is public, and signs nothing but the test data beside it. Never trust it.\n"


def make(folder, home):
    for name in FLOWS:
        shutil.copy(HERE / name, folder)
    command("migrate")

    from review.accounts.actions import add_account
    from tests.harness import work
    from tests.releases import order_threads
    from workflow.machine.enums import Actor

    for role in ("reviewer", "admin"):
        add_account(role, "not-a-secret-password", [role], by=Actor.command())
    threads = {
        status: command("start", "claims", "--input", json.dumps({"text": "Charged twice: 45,50 €", **more})).strip()
        for status, more in (
            ("completed", {}),
            ("waiting_for_human_review", {}),
            ("waiting_for_reconciliation", {"bank_hangs_up": True}),
        )
    }
    work()
    approve(threads["completed"])
    approve(threads["waiting_for_reconciliation"])
    orders = order_threads.make(folder, home)
    (folder / "orders.json").write_text(json.dumps(orders, indent=1) + "\n")
    # Both hold private keys, which sign nothing but this test data.
    shutil.make_archive(folder / "test-only-backup", "zip", home / "backup")
    with ZipFile(folder / "test-only-home.zip", "w") as archive:
        for file in (*home.glob("keys/[!.]*"), *home.glob("marks/*")):
            archive.write(file, file.relative_to(home))

    command("export", threads["completed"], "--out", folder / "bundle.zip")
    (folder / "log.checkpoint").write_text(command("checkpoint"))
    (folder / "public.pem").write_text(command("key", "show"))
    (folder / "test-only-signing-key.pem").write_text(WARNING + (home / "keys" / "signing.pem").read_text())
    (folder / "surface.txt").write_text("".join(f"{line}\n" for line in surface.lines()))
    shown = {status: json.loads(command("show", thread, "--json")) for status, thread in threads.items()}
    (folder / "threads.json").write_text(json.dumps(shown, indent=1) + "\n")
    with closing(sqlite3.connect(home / "vidima.sqlite3")) as database:
        (folder / "database.sql").write_text(dump_of(database))


def without_folders(error, format=traceback.format_exception):
    return [re.sub(r'File "[^"]*/', 'File "', text) for text in format(error)]


def main():
    version = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else HERE / version.rpartition(".")[0]
    folder.mkdir(exist_ok=True)
    for name in [name for name in os.environ if name.startswith(("VIDIMA_", "CELERY_", "DATABASE_URL", "DJANGO_"))]:
        del os.environ[name]
    # Records name the machine, its user and its folders, which do not belong in a repository.
    with (
        tempfile.TemporaryDirectory() as home,
        patch("socket.gethostname", return_value="example"),
        patch("getpass.getuser", return_value="example"),
        patch("traceback.format_exception", without_folders),
    ):
        os.environ |= {"VIDIMA_HOME": home, "VIDIMA_FLOWS": ",".join(str(folder / name) for name in FLOWS)}
        make(folder, Path(home))
    print(folder)


if __name__ == "__main__":
    main()
