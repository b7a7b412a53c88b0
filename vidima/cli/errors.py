"""Errors that the user can mend become one plain message. Any other is a bug, and keeps its traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from workflow.disk import DISK_FULL, is_disk_full
from workflow.errors import FlowError, Refused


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
