"""`vidima up --reload`: watches the folders of the flows, and restarts the supervised processes after an edit."""

import logging
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path

import click
import watchfiles

from vidima.processes.supervisor import FIRST_PAUSE, Supervisor
from workflow.config import config
from workflow.workspaces import workspace_folder

TEMPLATE_SUFFIXES = (".j2", ".jinja", ".jinja2")


def edits() -> Iterator[list[Path]]:
    """Yield the files that have changed since the last time, or none, several times a second."""
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # Nodes write Python files into workspaces. The filter takes a prefix of paths, so it ends with a slash.
    own = [f"{workspace_folder()}/"]
    changes = watchfiles.watch(
        *_folders(config().flows),
        watch_filter=watchfiles.PythonFilter(ignore_paths=own, extra_extensions=TEMPLATE_SUFFIXES),
        rust_timeout=round(FIRST_PAUSE * 1000),
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(changes)  # it starts to watch here, so call this before any process loads the flows
    return (sorted({Path(path) for _, path in changed}) for changed in changes)


def reload_on(changes: Iterable[list[Path]], supervisor: Supervisor, *, check: Sequence[str]) -> None:
    """`check` is a command that loads the flows. If it fails, the processes go on with the code that they have."""
    for paths in changes:
        supervisor.keep_alive()
        if not paths:
            continue
        for path in paths:
            # Python would take a file of the same size, saved within the same second, for the one that it compiled.
            Path(cache_from_source(str(path))).unlink(missing_ok=True)
        if subprocess.run(check, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL).returncode:
            click.echo("Not reloaded. Correct the error above, and save again.", err=True)
        else:
            supervisor.restart()
            click.echo(f"Reloaded, because {paths[0].name} changed.", err=True)


def _folders(sources: Iterable[str]) -> set[Path]:
    """The folder of each file, and the top package of each module. Nothing is imported."""
    found = set()
    for source in sources:
        if source.endswith(".py"):
            found.add(Path(source).expanduser().resolve().parent)
        elif (spec := PathFinder.find_spec(source.partition(".")[0])) and spec.origin:
            found.add(Path(spec.origin).resolve().parent)
        else:
            found.add(Path.cwd())
    return {folder for folder in found if folder.is_dir()} or {Path.cwd()}
