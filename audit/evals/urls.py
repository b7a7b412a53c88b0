from django.urls import path

from audit.evals import views
from workflow.web import registry

app_name = "vidima_evals"

urlpatterns = [
    path("", views.runs, name="runs"),
    path("runs/<int:run_id>/", views.run, name="run"),
    path("compare/", views.compare, name="compare"),
    path("cases/", views.cases, name="cases"),
    path("cases/offered/", views.offers, name="offers"),
    path("cases/<int:case_id>/", views.case, name="case"),
    path("cases/<int:case_id>/remove/", views.remove, name="remove"),
    path("cases/from/<uuid:thread_id>/", views.add, name="add"),
]

registry.add(registry.Entry("Evals", "vidima_evals:runs", "check", order=50))
registry.thread_actions.add("vidima/evals/thread_action.html", views.thread_action, order=60)
