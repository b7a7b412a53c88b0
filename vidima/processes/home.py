"""The home folder, which holds an installation's embedded database, broker and secrets."""

import os
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from workflow.errors import Refused

_LAST_RUN_FILE = "up.json"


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
            # If processes race, all use the key that was linked first, and none reads a partly written one.
            with suppress(FileExistsError):
                os.link(draft.name, path)
    return path.read_text().strip()


class LastRun(BaseModel):
    """The settings of the last `vidima up`, so that other commands need only VIDIMA_HOME."""

    version: Literal[1] = 1
    flows: tuple[str, ...]
    directory: Path  # where modules and relative paths among `flows` are found
    embedded_database: bool

    def write(self, home: Path) -> None:
        draft = home / f"{_LAST_RUN_FILE}.draft"
        draft.write_text(self.model_dump_json(indent=2), encoding="utf-8")
        draft.replace(home / _LAST_RUN_FILE)


def read_last_run(home: Path) -> LastRun | None:
    path = home / _LAST_RUN_FILE
    if not path.is_file():
        return None
    try:
        return LastRun.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise Refused(f"{path} cannot be read. Delete it; `vidima up` writes it again.") from error
