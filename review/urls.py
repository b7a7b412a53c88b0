from django.urls import path

from review.pages import calibration, calls, editing, queue, request, turns

app_name = "vidima_review"

urlpatterns = [
    path("", queue.queue, name="queue"),
    path("next/", turns.take_next, name="first"),
    path("calibration/", calibration.calibration, name="calibration"),
    path("<uuid:request_id>/", request.request_page, name="request"),
    path("<uuid:request_id>/standing/", request.standing, name="standing"),
    path("<uuid:request_id>/challenge/", request.challenge, name="challenge"),
    path("<uuid:request_id>/claim/", turns.claim, name="claim"),
    path("<uuid:request_id>/next/", turns.take_next, name="next"),
    path("<uuid:request_id>/edit/", editing.edit, name="edit"),
    path("<uuid:request_id>/checking/", editing.checking, name="checking"),
    path("<uuid:request_id>/calls/<int:number>/", calls.call, name="call"),
]
