"""What admins do to webhooks. Each change goes on the installation's chain."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.db.models import F, QuerySet

from vidima.models import Message, Webhook
from vidima.webhooks.posting import parse
from vidima.webhooks.signatures import encrypted, new_secret
from workflow.engine import clock
from workflow.engine.changing import installation_chain
from workflow.errors import Refused
from workflow.rules.actors import Actor

ADDED, CHANGED, REKEYED, DELETED = "webhook.added", "webhook.changed", "webhook.rekeyed", "webhook.deleted"
CHANGEOVER = timedelta(hours=24)


def add_webhook(*, url: str, events: Sequence[str], flow: str = "", paused: bool = False, by: Actor) -> Webhook:
    with installation_chain() as chain:
        webhook = Webhook.objects.create(
            url=url, events=list(events), flow=flow, paused=paused, secret=encrypted(new_secret()), created_at=chain.now
        )
        chain.append(ADDED, by, _on_record(webhook))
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
            chain.append(CHANGED, by, _on_record(webhook))


def rekey_webhook(webhook: Webhook, *, by: Actor) -> str:
    """Returns the new secret. For a while messages are signed with both, so the receiver can change over."""
    secret = new_secret()
    with installation_chain() as chain:
        row = Webhook.objects.filter(id=webhook.id)
        if row.update(old_secret=F("secret"), old_secret_until=chain.now + CHANGEOVER, secret=encrypted(secret)):
            chain.append(REKEYED, by, _on_record(webhook))
    return secret


def delete_webhook(webhook: Webhook, *, by: Actor) -> None:
    with installation_chain() as chain:
        if Webhook.objects.filter(id=webhook.id).delete()[0]:
            chain.append(DELETED, by, _on_record(webhook))


def send_again(messages: QuerySet[Message]) -> int:
    return messages.update(standing=Message.Standing.PENDING, tries=0, due_at=clock.now())


def _on_record(webhook: Webhook) -> dict[str, Any]:
    # The host alone: many services put a secret in the path.
    shown = {"host": parse(webhook.url).netloc, "events": webhook.events, "flow": webhook.flow}
    return {"webhook": str(webhook.id), **shown, "paused": webhook.paused}
