"""Calls to the service. They raise `NotPerformed` only where it is certain that it did nothing."""

import json
import os
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlencode, urlsplit

from vidima import NotPerformed
from workflow.config import config

from . import published_url

TIMEOUT_SECONDS = 30


def pay(amount_usd: Decimal, *, ticket: str, reference: str) -> None:
    _request("POST", "/payments", {"reference": reference, "ticket": ticket, "amount_usd": str(amount_usd)})


def amount_paid(reference: str) -> Decimal:
    payments = _request("GET", f"/payments?{urlencode({'reference': reference})}")
    return sum((Decimal(payment["amount_usd"]) for payment in payments), Decimal(0))


def send_mail(text: str, *, ticket: str, key: str) -> None:
    _request("POST", "/mail", {"ticket": ticket, "text": text}, {"Idempotency-Key": key})


def publish(package: str, version: str, source: str, *, reference: str) -> int:
    """Returns the release's number."""
    release = {"reference": reference, "package": package, "version": version, "source": source}
    return int(_request("POST", "/releases", release)["id"])


def release_number(reference: str) -> int | None:
    releases = _request("GET", f"/releases?{urlencode({'reference': reference})}")
    return releases[0]["id"] if releases else None


def hang_up_on_next_release(package: str) -> None:
    _request("POST", "/outages", {"package": package})


def ledgers() -> dict[str, list[dict[str, Any]]]:
    """Everything under `payments` and `mail`, oldest first."""
    return dict(_request("GET", "/"))


def _request(method: str, path: str, body: dict[str, str] | None = None, headers: dict[str, str] | None = None) -> Any:
    with closing(_connect()) as connection:
        content = json.dumps(body).encode() if body else None
        connection.request(method, path, content, {"Content-Type": "application/json", **(headers or {})})
        response = connection.getresponse()
        answer = response.read().decode()
    if 400 <= response.status < 500:
        raise NotPerformed(f"The example service refused the request: {answer}")
    if response.status >= 300:
        raise HTTPException(f"The example service answered {response.status}.")
    return json.loads(answer)


def _connect() -> HTTPConnection:
    url = os.environ.get("VIDIMA_EXAMPLE_SERVICES_URL") or published_url(config().home)
    if not url:
        raise NotPerformed(
            "The example service has not been started. Use `vidima demo`, or run "
            f"`python -m vidima.examples.services.server --home {config().home}`."
        )
    # http.client uses no proxy and retries nothing, and connecting is a step of its own, before any byte is sent.
    connection = HTTPConnection(urlsplit(url).netloc, timeout=TIMEOUT_SECONDS)
    try:
        connection.connect()
    except OSError as error:
        raise NotPerformed(f"The example service at {url} cannot be reached: {error}") from error
    return connection
