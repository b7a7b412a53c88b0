"""URLs of the review pages, with their sidebar entry and their panels on thread pages."""

from django.urls import path

from review.views import budgets, cover, files, queue, requests
from workflow.web import registry

app_name = "vidima_review"

urlpatterns = [
    path("", queue.queue, name="queue"),
    path("next/", queue.take_next, name="first"),
    path("calibration/", queue.calibration, name="calibration"),
    path("away/", cover.away, name="away"),
    path("away/<path:username>/", cover.away_for, name="away_for"),
    path("unapprovable/", cover.unapprovable, name="unapprovable"),
    path("<uuid:request_id>/", requests.request_page, name="request"),
    path("<uuid:request_id>/standing/", requests.standing, name="standing"),
    path("<uuid:request_id>/effects/", requests.effects, name="effects"),
    path("<uuid:request_id>/challenge/", requests.challenge, name="challenge"),
    path("<uuid:request_id>/claim/", queue.claim, name="claim"),
    path("<uuid:request_id>/next/", queue.take_next, name="next"),
    path("<uuid:request_id>/edit/", requests.edit, name="edit"),
    path("<uuid:request_id>/checking/", requests.checking, name="checking"),
    path("<uuid:request_id>/calls/<int:number>/", requests.call, name="call"),
]

registry.add(registry.Entry("Review", "vidima_review:queue", "inbox", order=20, count=queue.count_waiting))
registry.add(
    registry.Entry(
        "No approver", "vidima_review:unapprovable", "alert", order=21, count=cover.count_unapprovable, if_any=True
    )
)
registry.add_search(registry.Search("Search requests", "vidima_review:queue", order=20))
registry.thread_panels.add("vidima/review/thread_panel.html", requests.of_thread, order=20)
registry.thread_panels.add("vidima/review/way_forward.html", budgets.way_forward, order=2)
registry.step_panels.add("vidima/review/step_panel.html", requests.of_step, order=20)
registry.file_holders["review"] = files.holder_for_reviewer
