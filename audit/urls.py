from django.urls import URLPattern, path

from audit.registers import ACCESS_LOG, REGISTERS, Register
from audit.views import compare, costs, evidence, exports, find, paths, records, registers, search, timeline
from workflow.web import registry

app_name = "vidima_audit"


def _routes_of(register: Register, route: str) -> list[URLPattern]:
    return [
        path(route, registers.register_page, {"chosen": register}, name=register.name),
        path(f"{route}export/", registers.export, {"chosen": register}, name=f"{register.name}_export"),
    ]


urlpatterns = [
    path("", search.threads, name="threads"),
    path("paths/", paths.paths, name="paths"),
    path("costs/", costs.costs, name="costs"),
    path("export/", exports.export, name="export"),
    path("search/", find.search, name="search"),
    path("search/ids/", find.search_ids, name="search_ids"),
    path("search/erase/", find.erase, name="erase_found"),
    *(route for each in REGISTERS for route in _routes_of(each, f"registers/{each.name}/")),
    *_routes_of(ACCESS_LOG, "readings/"),
    path("check/", evidence.check, name="check"),
    path("check/public.pem", evidence.public_key, name="public_key"),
    path("compare/", compare.compare, name="compare"),
    path("threads/<uuid:thread_id>/", timeline.timeline, name="timeline"),
    path("threads/<uuid:thread_id>/cost/", compare.cost, name="thread_cost"),
    path("threads/<uuid:thread_id>/branches/<int:seq>/", timeline.branch, name="branch"),
    path("integrity/", records.integrity, name="integrity"),
    path("integrity/verify/", records.verify, name="verify"),
    path("integrity/checkpoint/", evidence.checkpoint, name="checkpoint"),
    path("retention/", records.retention, name="retention"),
    path("records/<uuid:thread_id>/", records.record, name="record"),
    path("records/<uuid:thread_id>/bundle/", records.bundle, name="bundle"),
    path("records/<uuid:thread_id>/erase/", records.confirm_action, {"verb": "erase"}, name="erase"),
    path("records/<uuid:thread_id>/hold/", records.confirm_action, {"verb": "hold"}, name="hold"),
    path("records/<uuid:thread_id>/release/", records.confirm_action, {"verb": "release"}, name="release"),
]

registry.add(registry.Entry("Retention", "vidima_audit:retention", "clock", order=45))
registry.thread_actions.add("vidima/audit/records/button.html", records.thread_button, order=80, content_free=True)
registry.thread_panels.add("vidima/audit/records/notices.html", records.thread_notices, order=1, content_free=True)
registry.gone_threads.add("vidima/audit/records/expired.html", records.tombstone, content_free=True)
registry.add(registry.Entry("Audit", "vidima_audit:threads", "shield", order=40))
registry.thread_tabs.add("vidima/audit/thread_tabs.html", timeline.thread_tabs, order=10, content_free=True)
registry.add_search(registry.Search("Search threads", "vidima_audit:search", order=10))
registry.add_search(registry.Search("Find a thread's id", "vidima_audit:search_ids", order=30))
