from django.urls import include, path

from audit import views

app_name = "vidima_audit"

urlpatterns = [
    path("", views.threads, name="threads"),
    path("", include("audit.records.urls")),
]
