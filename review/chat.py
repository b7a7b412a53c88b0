"""Chat channels, and sending to them through Apprise. A channel's URL is a secret, so it is in no row and no log."""

import logging
import re
from dataclasses import dataclass, field

from review.models import ChatMessage
from workflow.config import config
from workflow.signing.canonical import sha256
from workflow.store.outbox import delete_in_chunks
from workflow.teams import EVERY_TEAM, grant

_ENTRY = re.compile(r"(?:([^=:]*)=)?(.*)", re.DOTALL)  # a URL has its scheme's colon before any equals sign
_MESSAGES_PER_RUN = 50

logger = logging.getLogger("vidima.review")


@dataclass(frozen=True)
class Channel:
    number: int  # its place in the setting, by which the log names it
    roles: frozenset[str] | None  # None for every role of every team
    url: str = field(repr=False)

    @property
    def address(self) -> str:
        return sha256(self.url.encode())

    def hears(self, role: str, team: str) -> bool:
        return self.roles is None or not self.roles.isdisjoint({grant(role, team), grant(role, EVERY_TEAM)})


def channels() -> list[Channel]:
    """From `VIDIMA_CHAT`, such as `reviewer,lead@finance=slack://...; admin=discord://...`."""
    setting = config().chat
    entries = filter(None, map(str.strip, setting.get_secret_value().split(";") if setting else []))
    parsed = (found.groups() for found in map(_ENTRY.fullmatch, entries) if found)
    return [
        Channel(number, None if roles is None else frozenset(map(str.strip, roles.split(","))), url.strip())
        for number, (roles, url) in enumerate(parsed, 1)
    ]


def send_to_chat() -> None:
    by_address = {channel.address: channel for channel in channels()}
    failing: set[str] = set()  # so that a channel that times out does so once in a run
    for _ in range(_MESSAGES_PER_RUN):
        if (message := ChatMessage.due().exclude(address__in=failing).first()) is None:
            break
        if not message.claim():
            continue
        # Another sweeper may have the channel, or this one after a restart, so the message is kept.
        channel = by_address.get(message.address)
        if fault := _send(message, channel) if channel else "its channel is not in VIDIMA_CHAT":
            failing.add(message.address)
            then = "It will be tried again" if message.retry_later() else "It is dropped"
            logger.warning("Chat message %s was not sent: %s. %s.", message.id, fault, then)
        else:
            message.finish()
    delete_in_chunks(ChatMessage.objects.filter(due_at=None))


def _send(message: ChatMessage, channel: Channel) -> str | None:
    """Returns what went wrong."""
    import apprise

    logging.getLogger("apprise").disabled = True  # its messages can quote the URL
    client = apprise.Apprise(asset=apprise.AppriseAsset(app_id="Vidima", app_desc="Vidima", async_mode=False))
    if not client.add(channel.url):
        return f"entry {channel.number} of VIDIMA_CHAT is not a URL that Apprise knows"
    if not client.notify(title=message.subject, body=message.body, body_format=apprise.NotifyFormat.TEXT):
        return f"entry {channel.number} of VIDIMA_CHAT did not accept it"
    return None
