import ssl
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding
from urllib3.util import connection

from tests.vidima.webhooks.receiver import Receiver
from vidima.webhooks import delivery
from workflow.signing.keys import private_pem


def post(url):
    return delivery.post(url, b"{}", {})


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_a_failure_and_is_not_followed(receiver, status):
    receiver.status = status
    assert post(receiver.url) == (False, f"HTTP {status}, a redirect, which is not followed")
    assert [each.path for each in receiver.posts] == ["/"]


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "[::ffff:127.0.0.1]"])
def test_in_production_a_private_address_must_be_listed(receiver, configure, host):
    configure(production=True)
    outcome = post(f"http://{host}:{receiver.server_port}")
    assert not outcome.delivered and "VIDIMA_WEBHOOK_NETWORKS" in outcome.text
    assert receiver.posts == []


def test_a_listed_network_is_called_under_the_urls_own_name(receiver, configure):
    configure(production=True, webhook_networks="127.0.0.1/32")
    assert post(receiver.url).delivered
    assert receiver.posts[0].headers["Host"] == f"localhost:{receiver.server_port}"


def test_silence_and_a_closed_port_are_told_apart(monkeypatch):
    monkeypatch.setattr(delivery, "TIMEOUT_SECONDS", 0.2)
    with Receiver() as receiver:
        receiver.answering.clear()
        assert post(receiver.url).text.startswith("No answer")
    assert post(receiver.url) == (False, "The host took no connection.")


def test_the_next_address_is_tried_when_connecting_to_one_times_out(receiver, monkeypatch):
    connect = connection.create_connection

    def drop_ipv6(address, *args, **kwargs):
        if ":" in address[0]:
            raise TimeoutError
        return connect(address, *args, **kwargs)

    monkeypatch.setattr(connection, "create_connection", drop_ipv6)
    monkeypatch.setattr(delivery, "_allowed_addresses", lambda host, port: ["::1", "127.0.0.1"])
    assert post(receiver.url).delivered


def test_a_certificate_must_be_trusted_and_name_the_host(tmp_path, monkeypatch):
    key, name, now = Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=localhost"), datetime.now(UTC)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), False).sign(key, None)
    (pem := tmp_path / "localhost.pem").write_bytes(certificate.public_bytes(Encoding.PEM) + private_pem(key))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with Receiver(tls) as receiver:
        assert "certificate" in post(receiver.url).text
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert "certificate" in post(receiver.url.replace("localhost", "127.0.0.1")).text
        assert receiver.posts == []
        assert post(receiver.url).delivered
