from django.urls import path

from review import queue, request_page

app_name = "vidima_review"

urlpatterns = [
    path("", queue.queue, name="queue"),
    path("<uuid:request_id>/", request_page.request_page, name="request"),
    path("<uuid:request_id>/standing/", request_page.standing, name="standing"),
]
