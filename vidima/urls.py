"""Routes of the standalone site."""

from django.urls import include, path

handler500 = "workflow.web.errors.server_error"

urlpatterns = [
    path("", include("vidima.routes")),
    path("people/", include("review.people.urls")),
    path("accounts/", include("review.people.sign_in_urls")),
]
