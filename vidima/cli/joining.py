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
