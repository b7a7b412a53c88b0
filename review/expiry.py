"""As a request nears its expiry it goes to the head of the queue, and its reviewers are reminded."""

from django.db import transaction

from review.locking import lock_thread
from review.models import Notice, Request
from review.notices.posting import post
from review.ranking import rank_near_expiry
from workflow.engine import clock

_AT_ONCE = 2_000


def raise_expiring() -> None:
    for request in Request.objects.filter(rises_at__lte=clock.now()).defer("search_text")[:_AT_ONCE]:
        assert request.expires_at is not None
        # Another sweeper may have raised it, and closing a request clears the time too.
        still_due = Request.objects.filter(id=request.id, rises_at__isnull=False)
        with transaction.atomic():
            lock_thread(request.thread_id)
            if still_due.update(rises_at=None, rank=rank_near_expiry(request.expires_at)):
                post(Notice.Kind.EXPIRING, request)
