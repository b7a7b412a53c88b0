"""Routes of the standalone site."""

from django.urls import include, path

urlpatterns = [
    path("", include("vidima.routes")),
    path("people/", include("review.people.urls")),
    path("accounts/", include("review.people.sign_in_urls")),
]
