"""The admin's webhook pages and their actions. Each change to a webhook is recorded on the installation chain."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.db.models import Count, F, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_http_methods, require_POST, require_safe

from vidima.models import Message, Webhook
from vidima.webhooks import delivery
from vidima.webhooks.delivery import TYPES, decrypted, encrypted, new_secret, parse
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.runtime.registry import newest_flows
from workflow.store import clock
from workflow.store.transaction import installation_chain
from workflow.teams import EVERY_TEAM, grant, role_and_team
from workflow.text import count_of
from workflow.web.formatting import look_of
from workflow.web.forms.typed import SettingsForm
from workflow.web.grants import Grants
from workflow.web.http import page_or_part
from workflow.web.pagination import paginate
from workflow.web.permissions import ADMIN, grants_in, requires
from workflow.web.submissions import shown_once

ADDED, CHANGED, REKEYED, DELETED = "webhook.added", "webhook.changed", "webhook.rekeyed", "webhook.deleted"
OLD_SECRET_VALID_FOR = timedelta(hours=24)

_allow_form_methods = require_http_methods(["GET", "HEAD", "POST"])


def add_webhook(*, url: str, events: Sequence[str], flow: str = "", paused: bool = False, by: Actor) -> Webhook:
    with installation_chain() as chain:
        webhook = Webhook.objects.create(
            url=url, events=list(events), flow=flow, paused=paused, secret=encrypted(new_secret()), created_at=chain.now
        )
        chain.append(ADDED, by, _event_data(webhook))
    return webhook


def change_webhook(
    webhook: Webhook, *, add: Sequence[str] = (), drop: Sequence[str] = (), by: Actor, **settings: str | bool
) -> None:
    """`add` and `drop` are event types, and `settings` any of `url`, `flow` and `paused`. The rest stays."""
    with installation_chain() as chain:
        row = Webhook.objects.filter(id=webhook.id)
        if (present := row.values("url", "events", "flow", "paused").first()) is None:
            raise Refused("This webhook has been deleted.")
        events = [type for type in dict.fromkeys([*present["events"], *add]) if type not in drop]
        if not events:
            raise Refused("Someone else has changed this webhook, and with your change it would send nothing.")
        if (wanted := {**present, **settings, "events": events}) != present:
            row.update(**wanted)
            webhook.refresh_from_db()
            chain.append(CHANGED, by, _event_data(webhook))


def rekey_webhook(webhook: Webhook, *, by: Actor) -> str:
    """Returns the new secret. For a day, messages are also signed with the old one, so the receiver can switch."""
    secret = new_secret()
    with installation_chain() as chain:
        row = Webhook.objects.filter(id=webhook.id)
        if row.update(
            old_secret=F("secret"), old_secret_until=chain.now + OLD_SECRET_VALID_FOR, secret=encrypted(secret)
        ):
            chain.append(REKEYED, by, _event_data(webhook))
    return secret


def delete_webhook(webhook: Webhook, *, by: Actor) -> None:
    with installation_chain() as chain:
        if Webhook.objects.filter(id=webhook.id).delete()[0]:
            chain.append(DELETED, by, _event_data(webhook))


def send_again(messages: QuerySet[Message]) -> int:
    return messages.update(standing=Message.Standing.PENDING, tries=0, due_at=clock.now())


def _event_data(webhook: Webhook) -> dict[str, Any]:
    # Only the host is recorded, because many services put a secret in the path.
    shown = {"host": parse(webhook.url).netloc, "events": webhook.events, "flow": webhook.flow}
    return {"webhook": str(webhook.id), **shown, "paused": webhook.paused}


def _flows_in_words(flow: str, grants: Grants) -> str:
    name, team = role_and_team(flow)
    if name:
        return name
    if team:
        return f"Every flow of {'every team' if team == EVERY_TEAM else team}"
    return "Every flow that has no team" if any(grants.flow_teams.values()) else "Every flow"


class WebhookForm(SettingsForm):
    url = forms.CharField(label="URL", max_length=2000, widget=forms.URLInput(attrs={"placeholder": "https://"}))
    events = forms.MultipleChoiceField(
        choices=[(type, look_of(status).word) for status, type in TYPES.items()],
        label="Send when a thread takes this status",
        initial=list(TYPES.values()),
        widget=forms.CheckboxSelectMultiple,
        error_messages={"required": "Choose at least one."},
    )
    flow = forms.ChoiceField(required=False)
    paused = forms.BooleanField(required=False, help_text="Its messages are kept, and none is sent.")

    def __init__(self, request: HttpRequest, initial: dict[str, Any] | None = None) -> None:
        super().__init__(request.POST if request.method == "POST" else None, initial=initial)
        grants = grants_in(request)
        teams = grants.teams_where(lambda roles: ADMIN in roles)
        teams += [EVERY_TEAM] if grant(ADMIN, EVERY_TEAM) in grants.held else []
        # Keep the selected flow as a choice, even if its code is no longer loaded.
        selected = [initial["flow"]] if initial else []
        names = dict.fromkeys([*(grant("", team) for team in teams), *newest_flows(), *selected])
        flow: Any = self.fields["flow"]
        flow.choices = [(name, _flows_in_words(name, grants)) for name in names]
        flow.required = "" not in names

    def clean_url(self) -> str:
        try:
            return parse(self.cleaned_data["url"]).url
        except Refused as refusal:
            raise forms.ValidationError(str(refusal)) from None


@requires(ADMIN)
@_allow_form_methods
def webhooks(request: HttpRequest) -> HttpResponse:
    form = WebhookForm(request)
    if form.is_valid():
        added = add_webhook(**form.cleaned_data, by=Actor.of(request.user))
        return _show_secret(request, added, decrypted(added.secret))
    counts = {name: Count("messages", filter=Q(messages__standing=name)) for name in Message.Standing.values}
    found = Webhook.objects.annotate(**counts).order_by("created_at")
    context = {"form": form, "webhooks": [(each, _flows_in_words(each.flow, grants_in(request))) for each in found]}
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
@_allow_form_methods
def settings(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    webhook = get_object_or_404(Webhook, id=webhook_id)
    initial = {name: getattr(webhook, name) for name in ("url", "events", "flow", "paused")}
    form = WebhookForm(request, initial)
    if form.is_valid():
        changes = {name: value for name, value in form.changes.items() if name != "events"}
        try:
            change_webhook(
                webhook, add=form.ticked("events"), drop=form.unticked("events"), by=Actor.of(request.user), **changes
            )
        except Refused as refusal:
            form.add_error(None, str(refusal))
        else:
            return _redirect_to_log(request, webhook, "Saved.")
    context = {"webhook": webhook, "form": form}
    return render(request, "vidima/webhooks/settings.html", context, status=422 if form.errors else 200)


@requires(ADMIN)
@require_POST
def test(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    delivery.add_test_message(webhook := get_object_or_404(Webhook, id=webhook_id))
    return _redirect_to_log(request, webhook, "A test message is in the outbox.")


@requires(ADMIN)
@require_POST
def resend(request: HttpRequest, webhook_id: UUID, message_id: int | None = None) -> HttpResponse:
    """One message, or all that have not been delivered."""
    webhook = get_object_or_404(Webhook, id=webhook_id)
    chosen = ~Q(standing=Message.Standing.DELIVERED) if message_id is None else Q(id=message_id)
    count = send_again(webhook.messages.filter(chosen))
    return _redirect_to_log(request, webhook, f"{count_of(count, 'message')} will be sent again.")


@requires(ADMIN)
@require_POST
def rekey(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    webhook = get_object_or_404(Webhook, id=webhook_id)
    return _show_secret(request, webhook, rekey_webhook(webhook, by=Actor.of(request.user)), replaces=True)


@requires(ADMIN)
@require_POST
def delete(request: HttpRequest, webhook_id: UUID) -> HttpResponse:
    delete_webhook(get_object_or_404(Webhook, id=webhook_id), by=Actor.of(request.user))
    messages.success(request, "The webhook is deleted.")
    return redirect("vidima:webhooks")


def _show_secret(request: HttpRequest, webhook: Webhook, secret: str, **more: Any) -> HttpResponse:
    response = render(request, "vidima/webhooks/secret.html", {"webhook": webhook, "secret": secret, **more})
    return shown_once(response, then=reverse("vidima:webhook", args=[webhook.id]))


def _redirect_to_log(request: HttpRequest, webhook: Webhook, message: str) -> HttpResponse:
    messages.success(request, message)
    return redirect("vidima:webhook", webhook.id)
