"""Apart from `site`, which loads Django, since `vidima --help` imports this."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

P = ParamSpec("P")


def on_site(command: Callable[P, None]) -> Callable[P, None]:
    """Join the installation before the command runs, so that it can import models."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:
        from vidima.cli.site import join_site

        join_site()
        command(*args, **kwargs)

    return joined


def once_database_answers(command: Callable[P, None]) -> Callable[P, None]:
    """Like `on_site`, for a process that stays running, and so waits for a database that is down."""

    @wraps(command)
    def joined(*args: P.args, **kwargs: P.kwargs) -> None:
        from vidima.cli.site import join_site

        join_site(prepare=False)

        from vidima.processes.setup import prepare
        from vidima.processes.waiting import wait_for_database

        wait_for_database(lambda: prepare(migrate=False))
        command(*args, **kwargs)

    return joined
