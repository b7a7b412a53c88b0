from django.urls import path

from audit import views

app_name = "vidima_audit"

urlpatterns = [
    path("", views.threads, name="threads"),
]
