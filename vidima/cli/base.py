"""What the commands share: errors, options, opening the site, and output.

`vidima --help` imports this, so Django and pydantic are imported inside the functions that need them.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec

import click

from workflow.errors import DISK_FULL, FlowError, Refused, is_disk_full

P = ParamSpec("P")

port = click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any free port.")
workers = click.option(
    "--workers",
    "--concurrency",
    type=click.IntRange(1),
    help="The most steps that run at once. The default is 1,000, or 4 with --pool prefork or threads.",
)
pool = click.option(
    "--pool",
    type=click.Choice(["mixed", "prefork", "threads"]),
    help="By default (mixed), steps that are safe to repeat share processes, and the others get one each. "
    "With prefork every step gets one. With threads all share one, and none can be stopped.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn an error that the user can fix into one message. Any other is a bug, and keeps its traceback."""
    try:
        yield
    except (Refused, FlowError) as error:
        # It can quote a reason, a file or a node's error.
        raise click.ClickException("\n".join(map(_escaped, str(error).split("\n")))) from error
    except click.exceptions.Exit:
        raise  # --help ends this way, and must not load Django
    except Exception as error:
        from django.core.exceptions import ImproperlyConfigured
        from django.db import DatabaseError, OperationalError

        if is_disk_full(error):
            raise click.ClickException(DISK_FULL) from error
        if isinstance(error, OperationalError) or type(error) is DatabaseError:  # the second: a damaged SQLite file
            raise click.ClickException(f"Cannot use the database: {error}") from error
        if isinstance(error, PermissionError) and error.filename:
            raise click.ClickException(f"{printable(error.filename)} cannot be used: {error.strerror}.") from error
        if isinstance(error, ImproperlyConfigured):
            raise click.ClickException(str(error)) from error
        raise


def join_site(*, prepare: bool = True) -> None:
    from vidima import installation

    installation.join_site(prepare=prepare)


def require_database() -> None:
    """For a command that would pass, or find nothing, in a new database. Call it before `join_site` can make one."""
    from vidima import installation

    installation.join_site(prepare=False)

    from vidima.processes.setup import applied_migrations

    if not applied_migrations():
        raise Refused("The database is missing or empty. Check VIDIMA_HOME and DATABASE_URL, or run `vidima migrate`.")


def on_existing_site(command: Callable[P, None]) -> Callable[P, None]:
    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:
        require_database()
        on_site(command)(*args, **kwargs)

    return joined


def on_site(command: Callable[P, None]) -> Callable[P, None]:
    """Set Django up before the command runs, so that it can import models."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:
        join_site()
        command(*args, **kwargs)

    return joined


def on_site_when_ready(command: Callable[P, None]) -> Callable[P, None]:
    """Like `on_site`, for a long-running process: it waits for a database that is down."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:
        join_site(prepare=False)

        from vidima.processes.setup import prepare, wait_for_database

        wait_for_database(lambda: prepare(migrate=False))
        command(*args, **kwargs)

    return joined


def printable(text: object, *, width: int | None = None) -> str:
    """On one line, with control characters escaped, so that text from users and models cannot control the terminal."""
    line = _escaped(" ".join(str(text).split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def _escaped(line: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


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
