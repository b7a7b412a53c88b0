from uuid import UUID

from workflow.models import Thread


def lock_thread(thread_id: UUID) -> None:
    """Inside a transaction, before anything else: the engine locks a thread and then its requests and doubts."""
    Thread.objects.select_for_update().values("id").get(id=thread_id)
