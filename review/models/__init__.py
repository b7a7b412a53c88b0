"""What waits for people, and what they answered. These rows follow the event chain, which is the record."""

from review.models.closure import Closure
from review.models.decision import Decision
from review.models.identity import Identity
from review.models.notice import Mail, Notice
from review.models.request import OPEN, WITHDRAWN, Request, RequestQuerySet
from review.reconcile.models import Alarm, Doubt, LateResult

__all__ = [
    "OPEN",
    "WITHDRAWN",
    "Alarm",
    "Closure",
    "Decision",
    "Doubt",
    "Identity",
    "LateResult",
    "Mail",
    "Notice",
    "Request",
    "RequestQuerySet",
]
