from django.urls import path

from review.reconcile import doubt_page, queue

app_name = "vidima_reconcile"

urlpatterns = [
    path("", queue.queue, name="queue"),
    path("<uuid:doubt_id>/", doubt_page.doubt_page, name="doubt"),
    path("<uuid:doubt_id>/news/", doubt_page.news, name="news"),
    path("<uuid:doubt_id>/probe/", doubt_page.probe, name="probe"),
    path("<uuid:doubt_id>/alarm/", doubt_page.clear_alarm, name="clear_alarm"),
]
