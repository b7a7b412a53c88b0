from typing import Any

from workflow.definition.flow import Flow
from workflow.engine.definitions import code_for
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.records import ThreadRecord


def code_of(thread: Thread | ThreadRecord) -> Flow[Any]:
    """The flow that a thread is pinned to, for what needs its types."""
    if flow := code_for(thread.definition_id):
        return flow
    raise Refused(f"This needs the code of {thread.flow} version {thread.version}, which VIDIMA_FLOWS does not name.")
