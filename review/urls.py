from django.urls import path

from review.views import queue, requests

app_name = "vidima_review"

urlpatterns = [
    path("", queue.queue, name="queue"),
    path("next/", queue.take_next, name="first"),
    path("calibration/", queue.calibration, name="calibration"),
    path("<uuid:request_id>/", requests.request_page, name="request"),
    path("<uuid:request_id>/standing/", requests.standing, name="standing"),
    path("<uuid:request_id>/challenge/", requests.challenge, name="challenge"),
    path("<uuid:request_id>/claim/", queue.claim, name="claim"),
    path("<uuid:request_id>/next/", queue.take_next, name="next"),
    path("<uuid:request_id>/edit/", requests.edit, name="edit"),
    path("<uuid:request_id>/checking/", requests.checking, name="checking"),
    path("<uuid:request_id>/calls/<int:number>/", requests.call, name="call"),
]
