"""Where the operators' pages hook into the sidebar and into a thread's page."""

from typing import Any

from django.http import HttpRequest

from workflow.models import Thread
from workflow.web import budget_page, navigation, slots, thread_controls
from workflow.web.sending import send_buttons
from workflow.web.starting import run_again_button


def install() -> None:
    navigation.add(navigation.Entry("Flows", "vidima_workflow:flows", "flow", order=12))
    navigation.add(navigation.Entry("Batches", "vidima_workflow:batches", "rows", order=14))
    slots.thread_actions.add("vidima/operations/batch_link.html", _batch_link, order=1)
    slots.thread_actions.add("vidima/operations/send_buttons.html", send_buttons, order=4)
    slots.thread_actions.add("vidima/operations/run_again.html", run_again_button, order=6)
    thread_controls.add_to_thread_page()
    budget_page.add_to_thread_page()


def _batch_link(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    row = thread.batch_rows.order_by("batch__created_at").first() if thread.bulk else None
    return {"row": row} if row else None
