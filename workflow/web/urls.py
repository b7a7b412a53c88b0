from django.urls import path

from workflow.web import budget_page, dashboard, health, starting, step_page, thread_controls, thread_page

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
    path("healthz", health.healthz, name="healthz"),
]
