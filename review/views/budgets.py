"""The notice on a thread that its budget stopped: how it can go on, and whom to ask."""

from typing import Any

from django.http import HttpRequest

from review.accounts.actions import email_of, holding
from workflow.machine.enums import Cause, Status
from workflow.machine.reasons import Code
from workflow.models import Thread
from workflow.web.permissions import ADMIN, OPERATOR, has_role

_ADMINS_SHOWN = 5


def way_forward(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    is_stopped = thread.status == Status.FAILED and thread.cause == Cause.BUDGET and not thread.erased_at
    if not (is_stopped and has_role(request, OPERATOR, ADMIN)):
        return None
    return {
        "thread": thread,
        "is_daily": Code.OVER_DOLLARS_TODAY.value in thread.reason,
        "lacks_price": Code.NO_PRICE.value in thread.reason,
        "is_admin": has_role(request, ADMIN),
        "admins": [(each.get_username(), email_of(each)) for each in holding(ADMIN, thread.flow)[:_ADMINS_SHOWN]],
        "url": request.build_absolute_uri(request.path),
    }
