"""Where the operators' pages hook into the sidebar and into a thread's page."""

from typing import Any

from django.http import HttpRequest
from django.urls import path

from workflow.models import Thread
from workflow.web import http, registry
from workflow.web.views import actions, batches, dashboard, flows, threads
from workflow.web.views.actions import run_again_button, send_buttons


def install() -> None:
    registry.add(registry.Entry("Flows", "vidima_workflow:flows", "flow", order=12))
    registry.add(registry.Entry("Batches", "vidima_workflow:batches", "rows", order=14))
    registry.thread_actions.add("vidima/operations/batch_link.html", _batch_link, order=1)
    registry.thread_actions.add("vidima/operations/send_buttons.html", send_buttons, order=4)
    registry.thread_actions.add("vidima/operations/run_again.html", run_again_button, order=6)
    actions.add_controls()
    actions.add_budget_panel()


def _batch_link(request: HttpRequest, thread: Thread) -> dict[str, Any] | None:
    row = thread.batch_rows.order_by("batch__created_at").first() if thread.bulk else None
    return {"row": row} if row else None


app_name = "vidima_workflow"

urlpatterns = [
    path("", dashboard.dashboard, name="dashboard"),
    path("start/", actions.choose_flow, name="choose_flow"),
    path("start/<str:name>/", actions.start, name="start"),
    path("threads/<uuid:thread_id>/", threads.thread, name="thread"),
    path("threads/<uuid:thread_id>/steps/<int:number>/", threads.step, name="step"),
    path("threads/<uuid:thread_id>/cancel/", actions.cancel, name="cancel"),
    path("threads/<uuid:thread_id>/retry/", actions.retry, name="retry"),
    path("threads/<uuid:thread_id>/budget/", actions.budget, name="budget"),
    path("threads/<uuid:thread_id>/send/<str:wait>/", actions.send, name="send"),
    path("failures/", dashboard.failures, name="failures"),
    path("failures/<slug:group_id>/", dashboard.failure, name="failure"),
    path("failures/<slug:group_id>/settle/", dashboard.settle_failure, name="settle_failure"),
    path("flows/", flows.flow_list, name="flows"),
    path("flows/<str:name>/", flows.flow_page, name="flow"),
    path("flows/<str:name>/pause/", flows.switch_flow, {"verb": "pause"}, name="pause"),
    path("flows/<str:name>/resume/", flows.switch_flow, {"verb": "resume"}, name="resume"),
    path("batches/", batches.batch_list, name="batches"),
    path("batches/new/", batches.upload, name="upload"),
    path("batches/new/<uuid:upload_id>/", batches.preview, name="preview"),
    path("batches/<uuid:batch_id>/", batches.batch_page, name="batch"),
    path("batches/<uuid:batch_id>/cancel/", batches.batch_cancel, name="batch_cancel"),
    path("batches/<uuid:batch_id>/results.<slug:kind>", batches.batch_results, name="batch_results"),
    path("healthz", http.healthz, name="healthz"),
]
