"""The folder that holds an installation's embedded database, broker and secrets.

What `vidima up` leaves in the home, so that commands run beside it need no settings but VIDIMA_HOME.
"""

import os
import secrets
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from workflow.errors import Refused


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


FILE_NAME = "up.json"


class Note(BaseModel):
    version: Literal[1] = 1
    flows: tuple[str, ...]
    directory: Path  # where modules and relative paths among `flows` are found
    embedded_database: bool

    def write(self, home: Path) -> None:
        draft = home / f"{FILE_NAME}.draft"
        draft.write_text(self.model_dump_json(indent=2), encoding="utf-8")
        draft.replace(home / FILE_NAME)


def read_note(home: Path) -> Note | None:
    path = home / FILE_NAME
    try:
        return Note.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError as error:
        raise Refused(f"{path} cannot be read. Delete it; `vidima up` writes it again.") from error
