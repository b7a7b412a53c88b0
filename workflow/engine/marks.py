"""Marks: a file outside the database, with a line for each effect that was about to start.

A mark names the event that committed the effect's claim, by its hash. It is written after that commit and before the
effect, so a crash leaves no mark that an intact database lacks, and no later work can stand in for a lost event.
"""

import fcntl
import mmap
import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Literal
from uuid import UUID

from django.db.migrations.recorder import MigrationRecorder
from pydantic import BaseModel, ValidationError

from workflow.config import config
from workflow.errors import Refused
from workflow.whole_files import sync


class Mark(BaseModel):
    format: Literal[1] = 1
    thread: UUID
    seq: int
    hash: str
    flow: str
    node: str
    key: str
    origin: str
    claimed_at: datetime
    written_at: datetime


def mark_folder() -> Path:
    return (config().marks or config().home / "marks").expanduser()


def database_id() -> str:
    """When its tables were created. Every copy of a database has the same, those of earlier releases too."""
    migrations = MigrationRecorder.Migration.objects.filter(app="vidima_workflow", name="0001_initial")
    created = migrations.values_list("applied", flat=True).first()
    return f"{created.timestamp():.6f}" if created else "unmigrated"


def mark_file() -> Path:
    return mark_folder() / f"{database_id()}.jsonl"


def require_writable() -> None:
    nearest = next(path for path in (mark_file(), *mark_file().absolute().parents) if path.exists())
    if not os.access(nearest, os.R_OK | os.W_OK):
        raise Refused(f"Cannot write to {nearest}, so no effect can start. Set VIDIMA_MARKS to a writable folder.")


def append(path: Path, mark: Mark) -> None:
    """The mark is on disk when this returns."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with path.open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # appending alone is not atomic on a network file system
        is_new = file.seek(0, os.SEEK_END) == 0
        # The newline comes first, so that a line torn by a crash does not damage the next.
        line = b"\n" + mark.model_dump_json().encode()
        while line:
            line = line[file.write(line) :]
        if is_new:
            sync(path.parent)
            sync(path.parent.parent)
        fcntl.flock(file, fcntl.LOCK_UN)
        os.fsync(file.fileno())


def newest_first(path: Path) -> Iterator[Mark]:
    if not path.exists():
        return
    with path.open("rb") as file:
        if not (end := file.seek(0, os.SEEK_END)):
            return
        with mmap.mmap(file.fileno(), end, access=mmap.ACCESS_READ) as lines:
            while (start := lines.rfind(b"\n", 0, end)) >= 0:
                line, end = lines[start:end], start
                try:
                    yield Mark.model_validate_json(line)
                except ValidationError:
                    continue  # torn or still being written, so its effect has not started
