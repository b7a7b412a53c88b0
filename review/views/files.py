"""A reviewer may not read threads, so they get just the files that one of their requests shows."""

from uuid import UUID

from django.http import HttpRequest

from review.evidence import content_of
from review.permissions import visible_to
from workflow.store.files import holders_of


def holder_for_reviewer(request: HttpRequest, sha256: str) -> UUID | None:
    requests = visible_to(request).filter(thread_id__in=holders_of(sha256)).select_related("thread__definition")
    showing = (each for each in requests.order_by("-opened_at").iterator(20) if content_of(each).has_file(sha256))
    return next((each.thread_id for each in showing), None)
