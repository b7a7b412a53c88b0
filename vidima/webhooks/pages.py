"""An admin's pages: the webhooks, and each one's settings and delivery log."""

from typing import Any
from uuid import UUID

from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from vidima.models import Message, Webhook
from vidima.webhooks import actions, outbox
from vidima.webhooks.forms import WebhookForm
from vidima.webhooks.signatures import decrypted
from workflow.errors import Refused
from workflow.rules.actors import Actor
from workflow.web.formats import count_of
from workflow.web.htmx import page_or_part
from workflow.web.paging import paginate
from workflow.web.roles import ADMIN, requires

shows_a_form = require_http_methods(["GET", "HEAD", "POST"])


@requires(ADMIN)
@shows_a_form
def webhooks(request: HttpRequest) -> HttpResponse:
    form = WebhookForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        added = actions.add_webhook(**form.cleaned_data, by=Actor.of(request.user))
        return _show_secret(request, added, decrypted(added.secret))
    counts = {name: Count("messages", filter=Q(messages__standing=name)) for name in Message.Standing.values}
    context = {"form": form, "webhooks": Webhook.objects.annotate(**counts).order_by("created_at")}
    return render(request, "vidima/webhooks/list.html", context, status=422 if form.errors else 200)


@requires(ADMIN)
@require_safe
def log(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    webhook = get_object_or_404(Webhook, id=webhook_id)
    show = request.GET.get("show")
    rows = webhook.messages.prefetch_related("attempts")
    show = show if show in Message.Standing.values else None
    context = {
        "webhook": webhook,
        "page": paginate(request, rows.filter(standing=show) if show else rows, ["-id"]),
        "show": show,
        "standings": Message.Standing.choices,
        "has_undelivered": webhook.messages.exclude(standing=Message.Standing.DELIVERED).filter(tries__gt=0).exists(),
    }
    return page_or_part(request, "vidima/webhooks/log.html", "vidima/webhooks/log_live.html", context)


@requires(ADMIN)
@shows_a_form
def settings(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    webhook = get_object_or_404(Webhook, id=webhook_id)
    initial = {name: getattr(webhook, name) for name in ("url", "events", "flow", "paused")}
    form = WebhookForm(request.POST if request.method == "POST" else None, initial=initial)
    if form.is_valid():
        changes = {name: value for name, value in form.changes.items() if name != "events"}
        try:
            actions.change_webhook(
                webhook, add=form.ticked("events"), drop=form.unticked("events"), by=Actor.of(request.user), **changes
            )
        except Refused as refusal:
            form.add_error(None, str(refusal))
        else:
            return _back(request, webhook, "Saved.")
    context = {"webhook": webhook, "form": form}
    return render(request, "vidima/webhooks/settings.html", context, status=422 if form.errors else 200)


@requires(ADMIN)
@require_POST
def test(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    outbox.add_test_message(webhook := get_object_or_404(Webhook, id=webhook_id))
    return _back(request, webhook, "A test message is in the outbox.")


@requires(ADMIN)
@require_POST
def resend(request: HttpRequest, webhook_id: UUID, message_id: int | None = None) -> HttpResponse:
    """One message, or all that have not been delivered."""
    webhook = get_object_or_404(Webhook, id=webhook_id)
    chosen = ~Q(standing=Message.Standing.DELIVERED) if message_id is None else Q(id=message_id)
    count = actions.send_again(webhook.messages.filter(chosen))
    return _back(request, webhook, f"{count_of(count, 'message')} will be sent again.")


@requires(ADMIN)
@require_POST
def rekey(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    webhook = get_object_or_404(Webhook, id=webhook_id)
    return _show_secret(request, webhook, actions.rekey_webhook(webhook, by=Actor.of(request.user)), replaces=True)


@requires(ADMIN)
@require_POST
def delete(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    actions.delete_webhook(get_object_or_404(Webhook, id=webhook_id), by=Actor.of(request.user))
    messages.success(request, "The webhook is deleted.")
    return redirect("vidima:webhooks")


def _show_secret(request: HttpRequest, webhook: Webhook, secret: str, **more: Any) -> HttpResponse:
    return render(request, "vidima/webhooks/secret.html", {"webhook": webhook, "secret": secret, **more})


def _back(request: HttpRequest, webhook: Webhook, news: str) -> HttpResponse:
    messages.success(request, news)
    return redirect("vidima:webhook", webhook.id)
