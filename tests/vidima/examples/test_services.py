import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from decimal import Decimal
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from vidima import NotPerformed
from vidima.examples.services import client, published_url, service_command
from vidima.examples.services.server import listen
from workflow.config import Config


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("VIDIMA_EXAMPLE_SERVICES_URL", raising=False)
    monkeypatch.setattr(client, "config", lambda: Config(home=tmp_path))
    return tmp_path


@contextmanager
def running(home):
    process = subprocess.Popen(service_command(home))
    try:
        deadline = time.monotonic() + 60
        while not answers():
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.02)
        yield
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
        process.wait()


def answers():
    try:
        return bool(client.ledgers())
    except NotPerformed:
        return False


def test_a_repeated_payment_shows(service):
    for reference in ("a&b", "a&b", "other"):
        client.pay(Decimal("12.5"), ticket="t", reference=reference)
    assert [payment["amount_usd"] for payment in client.ledgers()["payments"]] == ["12.50"] * 3
    assert [client.amount_paid(reference) for reference in ("a&b", "a", "")] == [25, 0, 0]


def test_mail_with_one_key_is_sent_once(service):
    text = "Grüße 🏦\n\0'; --"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: client.send_mail(text, ticket="t", key="k"), range(16)))
    with pytest.raises(NotPerformed, match="different message"):
        client.send_mail("Something else", ticket="t", key="k")
    assert [mail["text"] for mail in client.ledgers()["mail"]] == [text]


@pytest.mark.parametrize("amount", ["0", "-1", "0.001", "NaN"])
def test_a_bad_amount_is_refused(service, amount):
    with pytest.raises(NotPerformed, match="amount_usd"):
        client.pay(Decimal(amount), ticket="t", reference="r")
    assert client.ledgers()["payments"] == []


@pytest.mark.parametrize(
    ("path", "body", "content_type", "status"),
    [
        ("/payments", "{", "application/json", 400),
        ("/payments", '{"reference": "r", "ticket": "t", "amount_usd": "1"}', "text/plain", 415),
        ("/mail", '{"ticket": "t", "text": "no key"}', "application/json", 400),
        ("/elsewhere", "{}", "application/json", 404),
    ],
)
def test_a_bad_request_changes_nothing(service, path, body, content_type, status):
    with closing(HTTPConnection(urlsplit(service.url).netloc)) as connection:
        connection.request("POST", path, body, {"Content-Type": content_type})
        assert connection.getresponse().status == status
    assert client.ledgers() == {"payments": [], "mail": []}


def test_proxy_variables_are_ignored(service, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert client.amount_paid("r") == 0


def test_a_connection_dropped_after_the_request_leaves_the_outcome_unknown(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("VIDIMA_EXAMPLE_SERVICES_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=lambda: listener.accept()[0].close()).start()
        with pytest.raises(ConnectionError):
            client.pay(Decimal(1), ticket="t", reference="r")


def test_the_service_keeps_its_port_and_ledger_over_a_restart(home):
    with pytest.raises(NotPerformed, match="has not been started"):
        client.ledgers()
    with running(home):
        url = published_url(home)
        client.pay(Decimal(3), ticket="t", reference="r")
    with pytest.raises(NotPerformed, match="cannot be reached"):
        client.pay(Decimal(3), ticket="t", reference="r")
    with running(home):
        assert published_url(home) == url
        assert client.amount_paid("r") == 3


def test_another_port_is_taken_when_the_last_one_is_busy(home):
    with listen(home) as first, listen(home) as second:
        assert published_url(home) == second.url != first.url
