from review.models import Request
from workflow.models import Thread


def lock_thread(request: Request) -> None:
    """Inside a transaction, before anything else: a decision locks the thread and then its request."""
    Thread.objects.select_for_update().values("id").get(id=request.thread_id)
