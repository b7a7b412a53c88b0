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

from vidima.processes.home import LastRun, read_last_run
from workflow.config import Config, config, configure
from workflow.errors import Refused


def open_site(*, migrate: bool = False, prepare: bool = True) -> None:
    """Set Django up. With `prepare`, set up an empty database; an older one is upgraded only with `migrate`."""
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
    """Open the site with the flows that `vidima up` last ran, unless VIDIMA_FLOWS is set."""
    last_run = read_last_run(_checked_config().home)
    if last_run and not last_run.embedded_database and not {"DATABASE_URL", "DJANGO_SETTINGS_MODULE"} & set(os.environ):
        raise Refused(f"The installation in {config().home} was last run with DATABASE_URL. Set it here too.")
    open_site(prepare=prepare)
    adopt_flows()


def adopt_flows() -> None:
    """Use the flows that `vidima up` last ran, unless VIDIMA_FLOWS is set."""
    last_run = read_last_run(_checked_config().home)
    if last_run and not config().flows:
        sys.path.append(str(last_run.directory))
        use_flows(
            *(
                str(last_run.directory / Path(flow).expanduser()) if flow.endswith(".py") else flow
                for flow in last_run.flows
            )
        )


def use_flows(*flows: str) -> None:
    """Set the flows of this process and its children."""
    os.environ["VIDIMA_FLOWS"] = ",".join(flows)
    configure(**{**config().model_dump(), "flows": flows})


def record_last_run() -> None:
    last_run = LastRun(flows=config().flows, directory=Path.cwd(), embedded_database=not os.environ.get("DATABASE_URL"))
    last_run.write(config().home)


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
