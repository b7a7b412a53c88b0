from django.urls import include, path

from audit.views import compare, costs, exports, paths, search, timeline

app_name = "vidima_audit"

urlpatterns = [
    path("", search.threads, name="threads"),
    path("paths/", paths.paths, name="paths"),
    path("costs/", costs.costs, name="costs"),
    path("export/", exports.export, name="export"),
    path("readings/", search.access_log, name="access_log"),
    path("compare/", compare.compare, name="compare"),
    path("threads/<uuid:thread_id>/", timeline.timeline, name="timeline"),
    path("threads/<uuid:thread_id>/cost/", compare.cost, name="thread_cost"),
    path("threads/<uuid:thread_id>/branches/<int:seq>/", timeline.branch, name="branch"),
    path("", include("audit.views.records")),
]
