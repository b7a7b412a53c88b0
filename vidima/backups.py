"""Backing up and restoring an installation: its database, keys and workspaces.

A backup is a numbered folder. It gets its name only once it is complete and on disk, and the one before it is removed
only after that.
"""

import fcntl
import hashlib
import os
import shutil
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from django.db import connection
from psycopg.conninfo import make_conninfo
from pydantic import BaseModel, ValidationError

from vidima.pooler import is_pooled
from vidima.processes import setup
from vidima.processes.home import make_home
from workflow.config import config
from workflow.errors import Refused
from workflow.files import atomic_write, sync, write_atomically
from workflow.machine.enums import Actor
from workflow.models import Event, Thread
from workflow.signing.keys import HASHING_SECRET, SIGNING_KEY, hashing_secret, key_folder, key_id, keyring, secret_in
from workflow.store import restores
from workflow.workspaces import workspace_folder

MANIFEST = "manifest.json"
DRAFT = ".vidima-draft"
NUMBERED = "backup-" + "[0-9]" * 6
SECRET_KEY = "secret_key"
DATABASE_FILES = {"sqlite": "vidima.sqlite3", "postgresql": "vidima.dump"}
# Connection parameters that hold no secret, and that the client programs know even with an older libpq.
LIBPQ_PARAMETERS = {
    *("host", "hostaddr", "port", "dbname", "user", "passfile", "options", "connect_timeout", "target_session_attrs"),
    *("sslmode", "sslrootcert", "sslcert", "sslkey", "sslcrl", "channel_binding", "gssencmode", "krbsrvname"),
}


class Manifest(BaseModel):
    format: Literal[1] = 1
    made_at: datetime
    vendor: str
    database_id: str
    files: dict[str, str]  # path to SHA-256


def back_up(folder: Path) -> Path:
    """Safe while Vidima runs. Returns the new backup, which is then the only one in `folder`."""
    if not _has_tables():
        raise Refused("There is no database to back up. Check VIDIMA_HOME and DATABASE_URL.")
    _refuse_pooler()
    setup.require_key()
    if any(folder.resolve().is_relative_to(source) for source in (key_folder().resolve(), workspace_folder())):
        raise Refused(f"{folder} is inside a folder that is backed up. Choose another.")
    with _plain_file_errors():
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _locked(folder):
            earlier = sorted(folder.glob(NUMBERED))
            if any(_read_manifest(each).database_id != restores.database_id() for each in earlier):
                raise Refused(f"{folder} holds the backup of another installation. Choose another folder.")
            number = int(earlier[-1].name.removeprefix("backup-")) + 1 if earlier else 1
            with _draft(folder) as draft:
                _write_backup(draft)
                backup = draft.rename(folder / f"backup-{number:06}")
            sync(folder)
            for each in earlier:
                with _draft(folder) as draft:
                    each.rename(draft)  # so that no numbered folder is ever half removed
    return backup


def restore(folder: Path, *, replace: bool, by: Actor) -> tuple[Manifest, Path | None]:
    """Returns the backup's manifest, and the folder that now holds whatever `replace` moved aside."""
    with _plain_file_errors(), _locked(folder):
        backup = max(folder.glob(NUMBERED), default=folder)
        manifest = _read_manifest(backup)
        _check(backup, manifest)
        _refuse_pooler()
        conflicts = [*_conflicting_database(), *_conflicting_keys(backup)]
        if conflicts and not replace:
            raise Refused(
                f"{conflicts[0]} is already there, so nothing was restored. To move it aside and restore, stop "
                "every process and add --replace."
            )
        make_home(config().home)
        restores.restore_notice().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(restores.restore_notice(), b"")
        aside = _move_aside(conflicts) if conflicts else None
        # Keys that are still here are the backup's or later ones, which record every rotation since, so they stay.
        _copy_missing(backup / "keys", key_folder(), last=SIGNING_KEY)
        if (backup / SECRET_KEY).exists() and not (config().home / SECRET_KEY).exists():
            _copy(backup / SECRET_KEY, config().home / SECRET_KEY)
        _copy_missing(backup / "workspaces", workspace_folder())
        _load_database(backup / DATABASE_FILES[manifest.vendor])
        setup.prepare(migrate=True)
        restores.detect(by=by)
        # Outside the home they may be those of a site that still runs, and this a trial of its backup.
        if (replace or workspace_folder().is_relative_to(config().home.resolve())) and (lost := _lost_workspaces()):
            aside = _move_aside(lost, aside)
    return manifest, aside


def _write_backup(draft: Path) -> None:
    made_at = datetime.now(UTC)
    # The database is copied first, so every key and commit that the copy refers to is copied after it exists.
    _dump_database(draft / DATABASE_FILES[connection.vendor])
    keys = keyring().key_id
    _copy_missing(key_folder(), draft / "keys")
    if keyring().key_id != keys:
        raise Refused("The signing key was rotated during the backup. Run the backup again.")
    if (config().home / SECRET_KEY).exists():
        _copy(config().home / SECRET_KEY, draft / SECRET_KEY)
    # The second pass gets the objects of any ref that moved during the first.
    for _ in range(2):
        _copy_missing(workspace_folder(), draft / "workspaces")
    files = {path.relative_to(draft).as_posix(): _digest(path) for path in sorted(draft.rglob("*")) if path.is_file()}
    manifest = Manifest(made_at=made_at, vendor=connection.vendor, database_id=restores.database_id(), files=files)
    write_atomically(draft / MANIFEST, manifest.model_dump_json(indent=2).encode())
    write_atomically(draft / ".gitignore", b"*\n")  # it holds private keys
    sync(draft)


def _read_manifest(backup: Path) -> Manifest:
    if not (path := backup / MANIFEST).exists():
        raise Refused(f"{backup} holds no backup that `vidima backup` made.")
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        raise Refused(f"{path} is damaged, or was written by a later version of Vidima.") from None


def _check(backup: Path, manifest: Manifest) -> None:
    if manifest.vendor != connection.vendor:
        remedy = "Unset DATABASE_URL" if manifest.vendor == "sqlite" else "Set DATABASE_URL to an empty database"
        raise Refused(f"This is not the backup of a {connection.display_name} database. {remedy}.")
    for name, digest in manifest.files.items():
        if not (backup / name).is_file() or _digest(backup / name) != digest:
            raise Refused(f"{backup / name} is missing or has changed since the backup, so nothing was restored.")


def _refuse_pooler() -> None:
    """pg_dump and pg_restore empty their session's search_path, and the pooler would pass that session on."""
    if connection.vendor == "postgresql" and is_pooled(connection):
        raise Refused(
            "A backup or a restore through PgBouncer would break its other clients. For this command, point "
            "DATABASE_URL at PostgreSQL itself, and set VIDIMA_PGBOUNCER=0."
        )


def _conflicting_database() -> list[Path]:
    if connection.vendor == "postgresql":
        if connection.introspection.table_names():
            raise Refused(
                f"The database {connection.settings_dict['NAME']} has tables, so nothing was restored. Create an "
                "empty database, and set DATABASE_URL to it."
            )
        return []
    path = _sqlite_path()
    if path.exists() and _is_in_use(path):
        raise Refused(f"{path} is in use, so nothing was restored. Stop every process first.")
    # A write-ahead log that was left behind would be applied to the restored file.
    return [file for suffix in ("", "-wal", "-shm") if (file := Path(f"{path}{suffix}")).exists()]


def _is_in_use(path: Path) -> bool:
    connection.close()
    with closing(sqlite3.connect(path, timeout=0)) as database:
        try:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.DatabaseError as error:
            return error.sqlite_errorcode == sqlite3.SQLITE_BUSY  # a damaged file is not in use
    return False


def _conflicting_keys(backup: Path) -> list[Path]:
    """Keys that are damaged, of another installation, or older than the backup's."""
    if not (key_folder() / SIGNING_KEY).exists():
        return []
    try:
        trusted = keyring().trusted
    except Refused:
        return [key_folder()]
    backup_key = load_pem_private_key((backup / "keys" / SIGNING_KEY).read_bytes(), password=None)
    if not isinstance(backup_key, Ed25519PrivateKey) or key_id(backup_key.public_key()) not in trusted:
        return [key_folder()]  # later keys still list the backup's key
    # So may those that replaced it when it was lost, but a rotation keeps the secret. A missing one is copied.
    is_copied = (backup / "keys" / HASHING_SECRET).exists() and not (key_folder() / HASHING_SECRET).exists()
    is_same_key = key_id(backup_key.public_key()) == keyring().key_id
    return [] if (is_copied and is_same_key) or _has_secret(secret_in(backup / "keys", backup_key)) else [key_folder()]


def _has_secret(secret: bytes) -> bool:
    try:
        return hashing_secret() == secret
    except Refused:
        return False


def _lost_workspaces() -> list[Path]:
    """Those of threads that the restored database lacks, which no erasure would find."""
    folders = workspace_folder().glob("????????-????-????-????-????????????")
    return [folder for folder in folders if not Thread.objects.filter(id=folder.name).exists()]


def _move_aside(paths: list[Path], aside: Path | None = None) -> Path:
    aside = aside or Path(tempfile.mkdtemp(prefix=f"replaced-{datetime.now(UTC):%Y%m%d}-", dir=config().home))
    for path in paths:
        shutil.move(path, aside)
    return aside


def _has_tables() -> bool:
    if connection.vendor == "sqlite" and not _sqlite_path().exists():
        return False  # a query would create the file
    return Event._meta.db_table in connection.introspection.table_names()


def _sqlite_path() -> Path:
    return Path(connection.settings_dict["NAME"])


def _dump_database(file: Path) -> None:
    if connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute("VACUUM INTO %s", [str(file)])  # one snapshot, without the bytes of deleted rows
    else:
        _run_postgres("pg_dump", "--format=custom", f"--file={file}")
    sync(file)


def _load_database(file: Path) -> None:
    """Atomic: a failure loads nothing."""
    if connection.vendor == "sqlite":
        _copy(file, _sqlite_path())
        sync(_sqlite_path().parent)
    else:
        _run_postgres("pg_restore", "--single-transaction", "--no-owner", "--no-privileges", str(file.resolve()))


def _run_postgres(program: str, *arguments: str) -> None:
    """Other users of a machine can read a command line, so the password goes in the environment."""
    if (path := shutil.which(program)) is None:
        raise Refused(f"{program} is not on PATH. Install PostgreSQL's client programs, as new as the server.")
    connection.ensure_connection()
    info = connection.connection.info
    parameters = {name: value for name, value in info.get_parameters().items() if name in LIBPQ_PARAMETERS}
    done = subprocess.run(
        [path, "--no-password", f"--dbname={make_conninfo(**{'dbname': info.dbname, **parameters})}", *arguments],
        env=os.environ | ({"PGPASSWORD": info.password} if info.password else {}),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Refused(f"{program} failed: {done.stderr.strip()}")


def _copy_missing(source: Path, target: Path, *, last: str = "") -> None:
    """Leaves out drafts, and the folders in which attempts work. Files may be removed while this runs."""
    for parent, folders, files in os.walk(source, onerror=_raise_unless_gone):
        relative = Path(parent).relative_to(source)
        (target / relative).mkdir(mode=0o700, parents=True, exist_ok=True)
        folders[:] = [] if relative.parts[1:] == ("checkouts",) else [name for name in folders if name[0] != "."]
        for name in sorted(files, key=lambda name: name == last):
            if not (name.startswith(".") or name.endswith(".lock") or (target / relative / name).exists()):
                with suppress(FileNotFoundError):
                    _copy(Path(parent, name), target / relative / name)
        sync(target / relative)


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, atomic_write(target) as copy:
        shutil.copyfileobj(original, copy)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    draft = folder / DRAFT
    shutil.rmtree(draft, ignore_errors=True)  # left by a backup that was killed
    draft.mkdir(mode=0o700)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The lock is on the folder itself, which may be read-only."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _plain_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"{error.filename or 'A file'} cannot be used: {error.strerror}.") from error
