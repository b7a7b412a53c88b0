from django.urls import path

from workflow.web import (
    batch_pages,
    budget_page,
    dashboard,
    failure_pages,
    flow_pages,
    health,
    sending,
    starting,
    step_page,
    thread_controls,
    thread_page,
    upload_pages,
)

app_name = "vidima_workflow"

urlpatterns = [
    path("", dashboard.dashboard, name="dashboard"),
    path("start/", starting.choose_flow, name="choose_flow"),
    path("start/<str:name>/", starting.start, name="start"),
    path("threads/<uuid:thread_id>/", thread_page.thread, name="thread"),
    path("threads/<uuid:thread_id>/steps/<int:number>/", step_page.step, name="step"),
    path("threads/<uuid:thread_id>/cancel/", thread_controls.cancel, name="cancel"),
    path("threads/<uuid:thread_id>/retry/", thread_controls.retry, name="retry"),
    path("threads/<uuid:thread_id>/budget/", budget_page.budget, name="budget"),
    path("threads/<uuid:thread_id>/send/<str:wait>/", sending.send, name="send"),
    path("failures/", failure_pages.failures, name="failures"),
    path("failures/<slug:group_id>/", failure_pages.failure, name="failure"),
    path("failures/<slug:group_id>/settle/", failure_pages.settle_failure, name="settle_failure"),
    path("flows/", flow_pages.flow_list, name="flows"),
    path("flows/<str:name>/", flow_pages.flow_page, name="flow"),
    path("flows/<str:name>/pause/", flow_pages.switch_flow, {"verb": "pause"}, name="pause"),
    path("flows/<str:name>/resume/", flow_pages.switch_flow, {"verb": "resume"}, name="resume"),
    path("batches/", batch_pages.batch_list, name="batches"),
    path("batches/new/", upload_pages.upload, name="upload"),
    path("batches/new/<uuid:upload_id>/", upload_pages.preview, name="preview"),
    path("batches/<uuid:batch_id>/", batch_pages.batch_page, name="batch"),
    path("batches/<uuid:batch_id>/cancel/", batch_pages.batch_cancel, name="batch_cancel"),
    path("batches/<uuid:batch_id>/results.<slug:kind>", batch_pages.batch_results, name="batch_results"),
    path("healthz", health.healthz, name="healthz"),
]
