"""Sets Django up for a command or a program, and creates the installation if there is none."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import django
from django.apps import apps
from pydantic import ValidationError

from vidima.processes.home import Note, read_note
from workflow.config import Config, config, configure
from workflow.errors import Refused


def open_site(*, migrate: bool = False, prepare: bool = True) -> None:
    """A database that is behind the code is upgraded only if `migrate` says so."""
    _checked_config()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "vidima.settings")
    with _without_gc():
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
def _without_gc() -> Iterator[None]:
    """Imported objects are never garbage. Scanning them slows start and exit, and copies a forked worker's memory."""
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
