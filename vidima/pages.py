"""Routes of this app's own pages."""

from django.urls import path

from vidima.api import auth
from vidima.webhooks import views as webhooks
from workflow.web import registry

app_name = "vidima"

urlpatterns = [
    path("tokens/", auth.tokens, name="tokens"),
    path("tokens/<uuid:token_id>/revoke/", auth.revoke, name="revoke_token"),
    path("webhooks/", webhooks.webhooks, name="webhooks"),
    path("webhooks/<uuid:webhook_id>/", webhooks.log, name="webhook"),
    path("webhooks/<uuid:webhook_id>/settings/", webhooks.settings, name="webhook_settings"),
    path("webhooks/<uuid:webhook_id>/test/", webhooks.test, name="test_webhook"),
    path("webhooks/<uuid:webhook_id>/resend/", webhooks.resend, name="resend_all"),
    path("webhooks/<uuid:webhook_id>/resend/<int:message_id>/", webhooks.resend, name="resend"),
    path("webhooks/<uuid:webhook_id>/rekey/", webhooks.rekey, name="rekey_webhook"),
    path("webhooks/<uuid:webhook_id>/delete/", webhooks.delete, name="delete_webhook"),
]

registry.add(registry.Entry("Webhooks", "vidima:webhooks", "bolt", order=80))
registry.add(registry.Entry("API tokens", "vidima:tokens", "tool", order=90))
