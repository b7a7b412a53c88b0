"""Routes of the standalone site."""

from django.urls import include, path

handler500 = "workflow.web.http.server_error"

urlpatterns = [
    path("", include("vidima.routes")),
    path("people/", include("review.accounts.views")),
    path("accounts/", include("review.accounts.urls")),
]
