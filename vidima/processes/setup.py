"""Creating, upgrading and checking the database and the signing key when a process starts."""

import fcntl
import logging
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import click
from django.apps import apps
from django.core.management import call_command
from django.db import DEFAULT_DB_ALIAS, OperationalError, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder

from audit.log.triggers import triggers
from vidima.processes.home import make_home
from vidima.processes.shadows import APPS
from workflow.config import config
from workflow.errors import Refused, is_disk_full
from workflow.models import Event
from workflow.signing.keys import RESTORE_KEYS, SIGNING_KEY, ensure_keys, key_folder, keyring
from workflow.store import routines
from workflow.store.rows import store_routines

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 2.0

logger = logging.getLogger("vidima.processes")


def prepare(*, migrate: bool) -> None:
    """Set up an empty database. In production only `migrate` does that, since it may be the wrong one."""
    if config().production and not migrate:
        if is_behind():
            raise Refused("The database is empty, or behind this version of Vidima. Run `vidima migrate`.")
    else:
        with _setup_lock():
            # A new key would not trust the approvals that a lost one signed.
            if not (key_folder() / SIGNING_KEY).exists() and not _has_history():
                ensure_keys()
            if migrate:
                require_key()  # a migration may need it
            _prepare_database(migrate=migrate)
            if migrate:
                from audit.rotation import finish_rotations

                finish_rotations()
    if config().production:
        require_key()


def is_behind() -> bool:
    """Whether one of Vidima's own migrations is not applied. It compares names, and imports no migration."""
    return not set(_own_migrations()) <= applied_migrations()


def applied_migrations() -> set[tuple[str, str]]:
    if connection.vendor == "sqlite" and not Path(connection.settings_dict["NAME"]).exists():
        return set()  # a query would create the file
    return set(MigrationRecorder(connection).applied_migrations())


def _own_migrations() -> Iterator[tuple[str, str]]:
    for app in apps.get_app_configs():
        if app.name in ("vidima", *APPS):
            package = import_module(f"{app.name}.migrations")
            yield from ((app.label, module.name) for module in iter_modules(package.__path__))


def damaged_routines() -> str:
    """The names of the functions, views and triggers that are missing, changed or disabled."""
    broken = routines.damaged([*store_routines(), *triggers()], DEFAULT_DB_ALIAS)
    return ", ".join(f"the {routine.kind.lower()} {routine.name}" for routine in broken)


def require_key() -> None:
    if not (path := key_folder() / SIGNING_KEY).exists():
        remedy = RESTORE_KEYS if _has_history() else "Run `vidima migrate`, and give every process the same keys."
        raise Refused(f"There is no signing key at {path}. {remedy}")
    keyring()


def _has_history() -> bool:
    tables = connection.introspection.table_names() if applied_migrations() else []
    return Event._meta.db_table in tables and Event.objects.exists()


def _prepare_database(*, migrate: bool) -> None:
    is_new = not applied_migrations()
    if not (migrate or is_new):
        if is_behind():
            raise Refused("The database is behind this version of Vidima. Run `vidima migrate` or `vidima up`.")
        return
    executor = MigrationExecutor(connection)
    if executor.migration_plan(executor.loader.graph.leaf_nodes()):
        click.echo("Setting up the database ..." if is_new else "Upgrading the database ...", err=True)
        call_command("migrate", interactive=False, verbosity=0)
    elif broken := damaged_routines():
        routines.install([*store_routines(), *triggers()], DEFAULT_DB_ALIAS)
        click.echo(f"Repaired {broken}.", err=True)


@contextmanager
def _setup_lock() -> Iterator[None]:
    home = config().home
    try:
        make_home(home)
        lock = (home / "setup.lock").open("a")
    except OSError as error:
        raise Refused(f"Cannot write to {home}: {error.strerror}. Set VIDIMA_HOME to another folder.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def wait_for_database(start: Callable[[], object]) -> None:
    """Call `start` until it succeeds, since a process may start before its database. SIGTERM ends the process."""
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    pause, logged = FIRST_PAUSE, None
    try:
        while True:
            try:
                start()
                return
            except OperationalError as error:
                if connection.vendor == "sqlite" and not (is_disk_full(error) or "locked" in str(error)):
                    raise  # there is no server to wait for
                # No thread has been read yet, so the message quotes no content.
                cause = "the disk is full" if is_disk_full(error) else " ".join(str(error).split())
            if cause != logged:
                logger.warning("Waiting for the database: %s", cause)
            connection.close()
            time.sleep(pause)
            pause, logged = min(pause * 2, LONGEST_PAUSE), cause
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
