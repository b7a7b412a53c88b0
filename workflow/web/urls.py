"""URLs of the operators' pages, with their sidebar entries and their buttons and panels on thread pages."""

from django.urls import path

from workflow.web import http, registry
from workflow.web.views import actions, batches, children, dashboard, files, flows, schedules, text, threads

app_name = "vidima_workflow"

urlpatterns = [
    path("", dashboard.dashboard, name="dashboard"),
    path("start/", actions.choose_flow, name="choose_flow"),
    path("start/<str:name>/", actions.start, name="start"),
    path("threads/<uuid:thread_id>/", threads.thread, name="thread"),
    path("threads/<uuid:thread_id>/steps/<int:number>/", threads.step, name="step"),
    path("threads/<uuid:thread_id>/text/", text.text_stream, name="text"),
    path("threads/<uuid:thread_id>/cancel/", actions.cancel, name="cancel"),
    path("threads/<uuid:thread_id>/retry/", actions.retry, name="retry"),
    path("threads/<uuid:thread_id>/budget/", actions.budget, name="budget"),
    path("threads/<uuid:thread_id>/send/<str:wait>/", actions.send, name="send"),
    path("files/<slug:sha256>/", files.file, name="file"),
    path("files/<slug:sha256>/pages/", files.pages, name="file_pages"),
    path("files/<slug:sha256>/pages/<int:number>/", files.page, name="file_page"),
    path("failures/", dashboard.failures, name="failures"),
    path("failures/<slug:group_id>/", dashboard.failure, name="failure"),
    path("failures/<slug:group_id>/settle/", dashboard.settle_failure, name="settle_failure"),
    path("flows/", flows.flow_list, name="flows"),
    path("flows/<str:name>/", flows.flow_page, name="flow"),
    path("flows/<str:name>/pause/", flows.switch_flow, {"verb": "pause"}, name="pause"),
    path("flows/<str:name>/resume/", flows.switch_flow, {"verb": "resume"}, name="resume"),
    *(
        path(f"flows/<str:flow>/schedules/<str:name>/{verb}/", schedules.switch_schedule, {"verb": verb}, name=name)
        for verb, name in (("pause", "pause_schedule"), ("resume", "resume_schedule"))
    ),
    path("flows/<str:name>/move/<int:version>/", flows.move, name="move"),
    path("batches/", batches.batch_list, name="batches"),
    path("batches/new/", batches.upload, name="upload"),
    path("batches/new/<uuid:upload_id>/", batches.preview, name="preview"),
    path("batches/<uuid:batch_id>/", batches.batch_page, name="batch"),
    path("batches/<uuid:batch_id>/cancel/", batches.batch_cancel, name="batch_cancel"),
    path("batches/<uuid:batch_id>/results.<slug:kind>", batches.batch_results, name="batch_results"),
    path("healthz", http.healthz, name="healthz"),
]

registry.add(registry.Entry("Threads", "vidima_workflow:dashboard", "threads", order=10))
registry.add(registry.Entry("Flows", "vidima_workflow:flows", "flow", order=12))
registry.add(registry.Entry("Batches", "vidima_workflow:batches", "rows", order=14))
registry.thread_actions.add("vidima/threads/parent_link.html", children.parent_link, order=0, content_free=True)
registry.thread_actions.add("vidima/operations/batch_link.html", batches.batch_link, order=1)
registry.thread_actions.add("vidima/operations/send_buttons.html", actions.send_buttons, order=4)
registry.thread_actions.add("vidima/threads/budget_button.html", actions.budget_button, order=5)
registry.thread_actions.add("vidima/operations/run_again.html", actions.run_again_button, order=6)
registry.thread_actions.add("vidima/threads/controls.html", actions.control_buttons, order=10)
registry.thread_panels.add("vidima/threads/children.html", children.children_panel, order=25, content_free=True)
registry.thread_panels.add("vidima/threads/controls_panel.html", actions.controls_panel, order=30)
registry.thread_panels.add("vidima/threads/budget_panel.html", actions.budget_panel, order=31)
