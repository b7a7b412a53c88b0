"""Sets Django up for a command, and makes the installation if there is none yet."""

import fcntl
import os
import sys
from pathlib import Path

import click
import django
from django.apps import apps
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from pydantic import ValidationError

from vidima.processes.home import make_home
from vidima.processes.note import Note, read_note
from workflow.config import Config, config, configure
from workflow.errors import Refused
from workflow.signing.keys import ensure_keys


def open_site(*, migrate: bool = False) -> None:
    """An empty database is always set up. One that is behind the code is upgraded only if `migrate` says so."""
    home = _checked_config().home
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "vidima.settings")
    django.setup()
    if not apps.is_installed("workflow"):
        module = os.environ["DJANGO_SETTINGS_MODULE"]
        raise Refused(f"DJANGO_SETTINGS_MODULE is {module}, which does not install Vidima's apps. Unset it.")
    try:
        make_home(home)
        lock = (home / "setup.lock").open("a")
    except OSError as error:
        raise Refused(f"Cannot write to {home}: {error.strerror}. Set VIDIMA_HOME to another folder.") from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _prepare_database(migrate=migrate)


def join_site() -> None:
    """Open the site for a command run beside `vidima up`, with that one's flows unless VIDIMA_FLOWS is set."""
    note = read_note(_checked_config().home)
    if note and not note.embedded_database and not {"DATABASE_URL", "DJANGO_SETTINGS_MODULE"} & set(os.environ):
        raise Refused(f"The installation in {config().home} was last run with DATABASE_URL. Set it here too.")
    open_site()
    adopt_flows()


def adopt_flows() -> None:
    """Those that `vidima up` last ran with, unless VIDIMA_FLOWS is set."""
    note = read_note(_checked_config().home)
    if note and not config().flows:
        sys.path.append(str(note.directory))
        use_flows(
            *(str(note.directory / Path(flow).expanduser()) if flow.endswith(".py") else flow for flow in note.flows)
        )


def use_flows(*flows: str) -> None:
    """For this process and its children."""
    os.environ["VIDIMA_FLOWS"] = ",".join(flows)
    configure(**{**config().model_dump(), "flows": flows})


def leave_note() -> None:
    note = Note(flows=config().flows, directory=Path.cwd(), embedded_database=not os.environ.get("DATABASE_URL"))
    note.write(config().home)


def _checked_config() -> Config:
    try:
        return config()
    except ValidationError as error:
        problems = (f"VIDIMA_{str(problem['loc'][0]).upper()}: {problem['msg']}" for problem in error.errors())
        raise Refused("; ".join(problems)) from error


def _prepare_database(*, migrate: bool) -> None:
    executor = MigrationExecutor(connection)
    is_new = not executor.loader.applied_migrations
    is_behind = bool(executor.migration_plan(executor.loader.graph.leaf_nodes()))
    if is_behind and not (migrate or is_new):
        raise Refused("The database is behind this version of Vidima. Run `vidima migrate` or `vidima up`.")
    if migrate or is_new:
        ensure_keys()
    if is_behind:
        click.echo("Setting up the database ..." if is_new else "Upgrading the database ...", err=True)
        call_command("migrate", interactive=False, verbosity=0)
