"""Webhook messages: enqueue one when a thread changes status, sign it, and deliver it at least once.

Signatures follow Standard Webhooks. A request goes only to an address that was checked, and follows no redirect.
"""

import hmac
import json
import logging
import secrets
import socket
import threading
import time
import uuid
from base64 import b64decode, b64encode, urlsafe_b64encode
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any, NamedTuple
from uuid import UUID

import urllib3
from cryptography.fernet import Fernet, InvalidToken
from django.db import connection, transaction
from django.db.models import Exists, OuterRef, Q
from urllib3.exceptions import (
    ConnectTimeoutError,
    HTTPError,
    LocationParseError,
    NewConnectionError,
    SSLError,
    TimeoutError,
)
from urllib3.util import Url, parse_url

from vidima.models import Attempt, Message, Webhook
from workflow.config import config
from workflow.errors import Refused, cause_of
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Kind, Status
from workflow.machine.state import Changeset, ThreadRecord, Write
from workflow.models import Thread
from workflow.signals import event_recorded
from workflow.signing.canonical import timestamp
from workflow.signing.keys import hashing_secret
from workflow.store import clock
from workflow.store.outbox import delete_in_chunks
from workflow.store.routines import sql_file

PAYLOAD_FORMAT = 1
TYPES = {status: f"thread.{status}" for status in Status if status != Status.RUNNING}
TEST = "webhook.test"
KEPT_FOR = timedelta(days=30)

# One statement for any number of webhooks, because it runs in the commit of every status change.
_ENQUEUE = sql_file("vidima", "enqueue_messages")

TIMEOUT_SECONDS = 10
LOOPBACK = (ip_network("127.0.0.0/8"), ip_network("::1/128"))

PREFIX = "whsec_"

logger = logging.getLogger("vidima.webhooks")


def listen() -> None:
    event_recorded.connect(_enqueue_status_change, sender=Kind.THREAD_STATUS)


def _enqueue_status_change(event: EventRecord, thread: ThreadRecord, changeset: Changeset, **_: Any) -> None:
    if (type := TYPES.get(event.data["status"])) is None:
        return
    # The reason and the facts are content. A receiver fetches them with a token that may read content.
    data = {
        "thread_id": str(thread.id),
        "flow": thread.flow,
        "version": thread.version,
        "status": event.data["status"],
        "cause": event.data["cause"],
        "outcome": thread.outcome,
        "current_nodes": thread.current_nodes,
        "seq": event.seq,
    }
    values = {
        "public_id": f"msg_{event.hash[:32]}",
        "type": type,
        "thread": Message._meta.get_field("thread_id").get_db_prep_save(thread.id, connection),
        "body": _payload(type, event.at, data),
        "at": connection.ops.adapt_datetimefield_value(event.at),
        "listed": f'%"{type}"%',
        "flow": thread.flow,
        "definition": thread.definition_id,
    }
    changeset.writes.append(Write(_ENQUEUE, values))


def add_test_message(webhook: Webhook) -> None:
    now = clock.now()
    body = _payload(TEST, now, {})
    webhook.messages.create(public_id=f"msg_{uuid.uuid4().hex}", type=TEST, body=body, created_at=now, due_at=now)


def _payload(type: str, at: datetime, data: dict[str, Any]) -> str:
    return json.dumps({"type": type, "timestamp": timestamp(at), "format": PAYLOAD_FORMAT, "data": data})


def prune() -> None:
    """Delete old messages. An undelivered one is kept as long as its thread, so that it can still be sent."""
    has_expired = Q(thread_id__isnull=False) & ~Exists(Thread.objects.filter(id=OuterRef("thread_id")))
    finished = Message.objects.filter(Q(standing=Message.Standing.DELIVERED) | has_expired)
    delete_in_chunks(finished.filter(created_at__lt=clock.now() - KEPT_FOR))


class Dispatcher:
    """Delivers to each webhook in its own thread, so that a slow receiver does not delay the others."""

    def __init__(self) -> None:
        self._threads: dict[UUID, threading.Thread] = {}

    def dispatch(self) -> None:
        self._threads = {webhook_id: thread for webhook_id, thread in self._threads.items() if thread.is_alive()}
        if not Message.due().exists():  # much cheaper than the query below, and usually there is nothing to send
            return
        has_work = Webhook.objects.filter(Exists(Message.due().filter(webhook=OuterRef("id"))), paused=False)
        for webhook_id in has_work.exclude(id__in=self._threads).values_list("id", flat=True):
            self._threads[webhook_id] = threading.Thread(target=_deliver_in_thread, args=[webhook_id], daemon=True)
            self._threads[webhook_id].start()


def _deliver_in_thread(webhook_id: UUID) -> None:
    try:
        deliver_due(webhook_id)
    except Exception as error:
        logger.error("Sending to webhook %s failed (%s), and will be tried again.", webhook_id, cause_of(error))
    finally:
        connection.close()


def deliver_due(webhook_id: UUID) -> None:
    """Deliver oldest first. Stop at the first failure, so a receiver that is down does not get its whole backlog."""
    waiting = Message.due().filter(webhook_id=webhook_id, webhook__paused=False).select_related("webhook")
    while message := waiting.first():
        if message.claim() and not _deliver(message):
            return


def _deliver(message: Message) -> bool:
    webhook = message.webhook
    started_at = clock.now()
    started = time.monotonic()
    try:
        headers = signed_headers(message.public_id, message.body, _signing_secrets(webhook, started_at))
    except Refused as refusal:
        delivered, outcome = False, str(refusal)
    else:
        delivered, outcome = post(webhook.url, message.body.encode(), headers)
    milliseconds = round((time.monotonic() - started) * 1000)

    with transaction.atomic():
        if not Message.objects.filter(id=message.id).select_for_update().first():
            return False  # its webhook was deleted meanwhile
        Attempt.objects.create(
            message=message, started_at=started_at, milliseconds=milliseconds, delivered=delivered, outcome=outcome
        )
        if delivered:
            message.finish(standing=Message.Standing.DELIVERED)
        else:
            message.retry_later(standing=Message.Standing.FAILED)
    return delivered


class Outcome(NamedTuple):
    delivered: bool
    text: str  # never the URL or an exception's message, which may hold a secret


def post(url: str, body: bytes, headers: Mapping[str, str]) -> Outcome:
    try:
        status = _post(parse(url), body, headers)
    except Refused as refusal:
        return Outcome(False, str(refusal))
    except (socket.gaierror, UnicodeError):
        return Outcome(False, "The host's name could not be looked up.")
    except SSLError:
        return Outcome(False, "The TLS handshake failed, or the certificate is not trusted.")
    except TimeoutError:
        return Outcome(False, f"No answer in {TIMEOUT_SECONDS} seconds.")
    except (HTTPError, OSError):
        return Outcome(False, "The connection broke.")
    if 300 <= status < 400:
        return Outcome(False, f"HTTP {status}, a redirect, which is not followed")
    return Outcome(200 <= status < 300, f"HTTP {status}")


def parse(url: str) -> Url:
    try:
        parts = parse_url(url)
    except LocationParseError:
        raise Refused("This is not a URL.") from None
    if parts.scheme not in ("http", "https") or not parts.host:
        raise Refused("The URL must start with https:// or http://, and name a host.")
    if parts.auth:
        raise Refused("Leave the user and password out of the URL. The signature tells the receiver who calls.")
    return parts


def _post(url: Url, body: bytes, headers: Mapping[str, str]) -> int:
    host = str(url.host).strip("[]")
    is_secure = url.scheme == "https"
    port = url.port or (443 if is_secure else 80)
    tls: dict[str, Any] = {"server_hostname": host, "assert_hostname": host} if is_secure else {}
    pool_type = urllib3.HTTPSConnectionPool if is_secure else urllib3.HTTPConnectionPool
    headers = {**headers, "Host": str(url.netloc), "Content-Type": "application/json", "User-Agent": "Vidima"}
    for address in _allowed_addresses(host, port):
        # Connect to the checked address, because a second look-up of the name might give another.
        with pool_type(address, port, timeout=TIMEOUT_SECONDS, retries=False, **tls) as pool:
            try:
                response = pool.urlopen("POST", url.request_uri, body, headers, redirect=False, preload_content=False)
            except (NewConnectionError, ConnectTimeoutError):
                continue
            response.close()
            return response.status
    raise Refused("The host took no connection.")


def _allowed_addresses(host: str, port: int) -> list[str]:
    found = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if allowed := [address for address in found if _is_allowed(address)]:
        return allowed
    raise Refused(f"Not sent: {found[0]} is not a public address, and VIDIMA_WEBHOOK_NETWORKS does not list it.")


def _is_allowed(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    listed = (*config().webhook_networks, *(() if config().production else LOOPBACK))
    return address.is_global or any(address in network for network in listed)


def signed_headers(message_id: str, body: str, keys: Sequence[str]) -> dict[str, str]:
    now = str(int(time.time()))
    signed = f"{message_id}.{now}.{body}".encode()
    digests = (hmac.digest(b64decode(key.removeprefix(PREFIX)), signed, "sha256") for key in keys)
    signature = " ".join(f"v1,{b64encode(digest).decode()}" for digest in digests)
    return {"webhook-id": message_id, "webhook-timestamp": now, "webhook-signature": signature}


def _signing_secrets(webhook: Webhook, now: datetime) -> list[str]:
    secrets = [decrypted(webhook.secret)]
    if webhook.old_secret_until and now < webhook.old_secret_until:
        try:
            secrets.append(decrypted(webhook.old_secret))
        except Refused:  # it may have been replaced because its keys were lost
            logger.debug("The old secret of webhook %s cannot be read, and is not used.", webhook.id)
    return secrets


def new_secret() -> str:
    return PREFIX + b64encode(secrets.token_bytes(32)).decode()


def encrypted(secret: str) -> str:
    """Secrets are stored encrypted, so that read access to the database is not enough to forge a message."""
    return _cipher().encrypt(secret.encode()).decode()


def decrypted(stored: str) -> str:
    try:
        return _cipher().decrypt(stored).decode()
    except InvalidToken:
        raise Refused("This machine's keys cannot read the signing secret. Restore them, or replace it.") from None


def _cipher() -> Fernet:
    # The label is not UTF-8, so it equals no start or send key, whose keyed hashes are in the database.
    return Fernet(urlsafe_b64encode(hmac.digest(hashing_secret(), b"\xffvidima-webhook-secrets-1", "sha256")))
