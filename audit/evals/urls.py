from django.urls import path

from audit.evals import case_pages, pages

app_name = "vidima_evals"

urlpatterns = [
    path("", pages.runs, name="runs"),
    path("runs/<int:run_id>/", pages.run, name="run"),
    path("compare/", pages.compare, name="compare"),
    path("cases/", case_pages.cases, name="cases"),
    path("cases/offered/", case_pages.offers, name="offers"),
    path("cases/<int:case_id>/", case_pages.case, name="case"),
    path("cases/<int:case_id>/remove/", case_pages.remove, name="remove"),
    path("cases/from/<uuid:thread_id>/", case_pages.add, name="add"),
]
