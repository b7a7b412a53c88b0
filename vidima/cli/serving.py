"""What `up` and `demo` share: web, worker and sweeper under one supervisor."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import click
from django.db import connections

from vidima.installation import leave_note
from vidima.processes import web
from vidima.processes.supervisor import Child, Supervisor
from workflow.store.queries import register_all


class Serving(NamedTuple):
    url: str
    supervisor: Supervisor


@contextmanager
def serving(*, port: int, workers: int, pool: str, services: Sequence[Child] = ()) -> Iterator[Serving]:
    """Enters once the site answers. The processes stop when the block ends."""
    register_all()  # a flow that cannot load is refused here, once, and not by each restart of each child
    connections.close_all()
    with web.bind(port) as listener:
        leave_note()
        vidima = _own_command()
        socket = listener.fileno()
        children = [
            *services,
            Child("worker", [*vidima, "worker", "--workers", str(workers), "--pool", pool]),
            Child("sweeper", [*vidima, "sweeper"]),
            Child("web", [*vidima, "web", "--socket", str(socket)], inherits=[socket]),
        ]
        port = listener.getsockname()[1]
        url = f"http://localhost:{port}"  # not 127.0.0.1, where browsers refuse passkeys
        os.environ.setdefault("VIDIMA_URL", url)
        with Supervisor(children) as supervisor:
            supervisor.run_until(lambda: web.is_healthy(port))
            yield Serving(url, supervisor)


def _own_command() -> list[str]:
    """However this process was started (`vidima`, `python -m vidima`, `manage.py vidima`), less the subcommand."""
    subcommand = sys.argv.index(str(click.get_current_context().info_name), 1)
    return [sys.executable, *sys.orig_argv[1 : subcommand - len(sys.argv)]]
