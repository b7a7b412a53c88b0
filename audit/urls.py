from django.urls import include, path

from audit.explorer import costs_page, exports, paths_page, readings_page, threads_page
from audit.explorer.story import branch_page, compare_page, cost_page, story_page

app_name = "vidima_audit"

urlpatterns = [
    path("", threads_page.threads, name="threads"),
    path("paths/", paths_page.paths, name="paths"),
    path("costs/", costs_page.costs, name="costs"),
    path("export/", exports.export, name="export"),
    path("readings/", readings_page.readings, name="readings"),
    path("compare/", compare_page.compare, name="compare"),
    path("threads/<uuid:thread_id>/", story_page.story, name="story"),
    path("threads/<uuid:thread_id>/cost/", cost_page.cost, name="thread_cost"),
    path("threads/<uuid:thread_id>/branches/<int:seq>/", branch_page.branch, name="branch"),
    path("", include("audit.records.urls")),
]
