from typing import Any

from workflow.definition.flow import Flow
from workflow.definition.loading import flow_with
from workflow.errors import Refused
from workflow.models import Thread
from workflow.rules.records import ThreadRecord


def code_of(thread: Thread | ThreadRecord) -> Flow[Any]:
    """The flow that a thread is pinned to, for what needs its types."""
    if flow := flow_with(thread.definition_id):
        return flow
    raise Refused(f"This needs the code of {thread.flow} version {thread.version}, which VIDIMA_FLOWS does not name.")
