from django.urls import path

from workflow.web import dashboard, health, starting, step_page, thread_page

app_name = "vidima_workflow"

urlpatterns = [
    path("", dashboard.dashboard, name="dashboard"),
    path("start/", starting.choose_flow, name="choose_flow"),
    path("start/<str:name>/", starting.start, name="start"),
    path("threads/<uuid:thread_id>/", thread_page.thread, name="thread"),
    path("threads/<uuid:thread_id>/steps/<int:number>/", step_page.step, name="step"),
    path("healthz", health.healthz, name="healthz"),
]
