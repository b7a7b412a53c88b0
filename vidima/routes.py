"""Every page and the API, without the sign-in pages. A host site includes this module, under any prefix."""

from django.urls import include, path

urlpatterns = [
    path("", include("workflow.web.urls")),
    path("", include("vidima.pages")),
    path("review/", include("review.urls")),
    path("reconcile/", include("review.reconcile.views")),
    path("threads/", include("review.views.repairs")),
    path("audit/", include("audit.urls")),
    path("evals/", include("audit.evals.urls")),
    path("api/v1/", include("vidima.api.urls")),
    path("mcp", include("vidima.api.mcp")),
]
