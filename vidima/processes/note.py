"""What `vidima up` leaves in the home, so that commands run beside it need no settings but VIDIMA_HOME."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from workflow.errors import Refused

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
