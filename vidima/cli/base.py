"""Errors that the user can mend become one plain message. Any other is a bug, and keeps its traceback.

Apart from `site`, which loads Django, since `vidima --help` imports this.

Options that several commands share.

Sets Django up for a command, and makes the installation if there is none yet.

Results for a terminal. Text from people and models must not be able to steer it.
"""

import gc
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import ParamSpec

import click
import django
from django.apps import apps
from pydantic import ValidationError

from vidima.processes.home import Note, read_note
from workflow.config import Config, config, configure
from workflow.errors import DISK_FULL, FlowError, Refused, is_disk_full


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (Refused, FlowError) as error:
        raise click.ClickException(str(error)) from error
    except click.exceptions.Exit:
        raise  # how --help ends, which must not load Django
    except Exception as error:
        from django.core.exceptions import ImproperlyConfigured
        from django.db import OperationalError

        if is_disk_full(error):
            raise click.ClickException(DISK_FULL) from error
        if isinstance(error, OperationalError):
            raise click.ClickException(f"Cannot use the database: {error}") from error
        if isinstance(error, ImproperlyConfigured):
            raise click.ClickException(str(error)) from error
        raise


port = click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any free port.")
workers = click.option(
    "--workers", "--concurrency", type=click.IntRange(1), default=4, help="How many steps can run at once."
)
pool = click.option(
    "--pool",
    type=click.Choice(["prefork", "threads"]),
    default="threads" if sys.platform == "darwin" else "prefork",  # macOS's own libraries do not survive a fork
    help="Processes can be stopped in the middle of a node. Threads suit many slow calls.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def open_site(*, migrate: bool = False, prepare: bool = True) -> None:
    """A database that is behind the code is upgraded only if `migrate` says so."""
    _checked_config()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "vidima.settings")
    with _uncollected():
        django.setup()
    if not apps.is_installed("workflow"):
        module = os.environ["DJANGO_SETTINGS_MODULE"]
        raise Refused(f"DJANGO_SETTINGS_MODULE is {module}, which does not install Vidima's apps. Unset it.")
    if prepare:
        from vidima.processes import setup

        setup.prepare(migrate=migrate)


def join_site(*, prepare: bool = True) -> None:
    """Open the site for a command run beside `vidima up`, with that one's flows unless VIDIMA_FLOWS is set."""
    note = read_note(_checked_config().home)
    if note and not note.embedded_database and not {"DATABASE_URL", "DJANGO_SETTINGS_MODULE"} & set(os.environ):
        raise Refused(f"The installation in {config().home} was last run with DATABASE_URL. Set it here too.")
    open_site(prepare=prepare)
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


@contextmanager
def _uncollected() -> Iterator[None]:
    """What imports make lives for ever. Collecting it would slow every start and exit, and unshare a fork's memory."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _checked_config() -> Config:
    try:
        return config()
    except ValidationError as error:
        problems = (f"VIDIMA_{str(problem['loc'][0]).upper()}: {problem['msg']}" for problem in error.errors())
        raise Refused("; ".join(problems)) from error


P = ParamSpec("P")


def on_site(command: Callable[P, None]) -> Callable[P, None]:
    """Join the installation before the command runs, so that it can import models."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:

        join_site()
        command(*args, **kwargs)

    return joined


def once_database_answers(command: Callable[P, None]) -> Callable[P, None]:
    """Like `on_site`, for a process that stays running, and so waits for a database that is down."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:

        join_site(prepare=False)

        from vidima.processes.setup import prepare, wait_for_database

        wait_for_database(lambda: prepare(migrate=False))
        command(*args, **kwargs)

    return joined


def printable(text: object, *, width: int | None = None) -> str:
    """On one line, with control characters spelled out."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(str(text).split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def print_table(rows: Iterable[Sequence[object]], *, indent: str = "") -> None:
    """Aligned with spaces alone, so that grep and cut can read it."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json_array(values: Iterable[object]) -> None:
    """One value a line, as they come, so that a long list is never held in memory."""
    click.echo("[", nl=False)
    for index, value in enumerate(values):
        click.echo(f"{',' if index else ''}\n{json.dumps(value)}", nl=False)
    click.echo("\n]")


def dollars(usd: str | None) -> str:
    return "unknown" if usd is None else f"${usd}"
