from typing import Any

from workflow.rules.records import EventRecord
from workflow.workspaces.repository import Repository


def remove_workspace(event: EventRecord, **_: Any) -> None:
    """Runs before the erasure commits, so that no crash can leave files behind a thread that says it has none."""
    Repository(event.chain).remove()
