import sys
from typing import Any

from django.core.mail.backends.console import EmailBackend


class Backend(EmailBackend):
    """Prints mail among the logs, since standard output is for a command's results."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, stream=sys.stderr, **kwargs)
