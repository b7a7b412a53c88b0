"""Workspaces for simulated threads, apart from the installation's."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import UUID

from workflow.config import overridden
from workflow.workspaces.repository import Repository


@contextmanager
def scratch_workspace(thread_id: UUID) -> Iterator[None]:
    """Lend nodes a copy of the thread's repository. Recorded tool calls name files that only it holds."""
    real = Repository(thread_id).path
    with tempfile.TemporaryDirectory(prefix="vidima-") as scratch, overridden(workspaces=Path(scratch)):
        if real.exists():
            copy = Repository(thread_id).path
            shutil.copytree(real, copy, ignore=shutil.ignore_patterns("checkouts"))
            (copy / "checkouts").mkdir()
        yield
