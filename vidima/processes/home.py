"""The folder that holds an installation's embedded database, broker and secrets."""

import os
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path


def make_home(home: Path) -> None:
    if not home.is_dir():
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The default home lies in the user's project, and holds private keys.
        (home / ".gitignore").write_text("*\n")


@cache
def secret_key(home: Path) -> str:
    """Django's secret key, made on first use."""
    path = home / "secret_key"
    if not path.exists():
        make_home(home)
        with tempfile.NamedTemporaryFile("w", dir=home) as draft:
            draft.write(secrets.token_urlsafe(50))
            draft.flush()
            os.fsync(draft.fileno())
            # Of processes that race here, the first to link wins, and none reads half a key.
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()
