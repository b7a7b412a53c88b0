"""What waits for people, and what they answered. These rows follow the event chain, which is the record."""

from review.models.decision import Decision
from review.models.request import OPEN, WITHDRAWN, Request, RequestQuerySet

__all__ = ["OPEN", "WITHDRAWN", "Decision", "Request", "RequestQuerySet"]
