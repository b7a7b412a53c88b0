from django.urls import path

from audit.records import actions, integrity_page, record_page, retention_page

urlpatterns = [
    path("integrity/", integrity_page.integrity, name="integrity"),
    path("integrity/verify/", integrity_page.verify, name="verify"),
    path("integrity/checkpoint/", integrity_page.checkpoint, name="checkpoint"),
    path("retention/", retention_page.retention, name="retention"),
    path("records/<uuid:thread_id>/", record_page.record, name="record"),
    path("records/<uuid:thread_id>/bundle/", actions.bundle, name="bundle"),
    path("records/<uuid:thread_id>/erase/", actions.act, {"verb": "erase"}, name="erase"),
    path("records/<uuid:thread_id>/hold/", actions.act, {"verb": "hold"}, name="hold"),
    path("records/<uuid:thread_id>/release/", actions.act, {"verb": "release"}, name="release"),
]
