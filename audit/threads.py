from uuid import UUID

from audit.models import Tombstone
from workflow.engine.reading import thread_uuid
from workflow.engine.summaries import get_thread
from workflow.errors import Refused
from workflow.models import Thread


def living_thread(thread_id: UUID | str) -> Thread:
    """The thread, or a refusal that tells one that has expired from one that never was."""
    if Tombstone.objects.filter(chain=thread_uuid(thread_id)).exists():
        raise Refused(f"Thread {thread_id} has expired. All that is left of it is its tombstone.")
    return get_thread(thread_id)
