"""For the standalone site. A host site has its own ways to manage people."""

from django.urls import path

from review.people import pages

app_name = "vidima_people"

urlpatterns = [
    path("", pages.people, name="list"),
    path("add/", pages.add, name="add"),
    path("<int:key>/", pages.person, name="person"),
]
