"""A TLS broker must show a trusted certificate for its own name."""

import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme
from celery import Celery
from django.core.exceptions import ImproperlyConfigured
from kombu.exceptions import OperationalError

from tests.installation import Installation
from tests.servers import Redis
from vidima.celery import tls_options

WRONG = {"stranger": "unable to get local issuer", "other name": "mismatch"}


@pytest.fixture
def certificates(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    issued = {
        "right": authority.issue_cert("127.0.0.1"),
        "stranger": trustme.CA().issue_cert("127.0.0.1"),
        "other name": authority.issue_cert("broker.invalid"),
    }
    for name, certificate in issued.items():
        certificate.private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    return {name: tmp_path / f"{name}.pem" for name in issued}


def connect(url):
    app = Celery(set_as_current=False, fixups=[], broker=url, broker_use_ssl=tls_options(url))
    with app.connection_for_write() as broker:
        return broker.ensure_connection(max_retries=0).connected


@pytest.mark.redis
def test_redis_is_used_only_with_the_right_certificate(certificates, tmp_path, monkeypatch):
    for name, words in WRONG.items():
        with Redis(tmp_path, certificate=certificates[name]) as redis:
            for query in ("", f"?ssl_ca_certs={tmp_path}/authority.pem"):
                with pytest.raises(OperationalError, match=words):
                    connect(redis.url + query)
    with Redis(tmp_path, certificate=certificates["right"]) as redis:
        assert connect(redis.url)
        monkeypatch.delenv("SSL_CERT_FILE")
        assert connect(f"{redis.url}?ssl_ca_certs={tmp_path}/authority.pem")


@pytest.mark.redis
@pytest.mark.sqlite
def test_doctor_names_a_wrong_certificate(certificates, tmp_path):
    installation = Installation(tmp_path)
    with Redis(tmp_path, certificate=certificates["stranger"]) as redis:
        installation.environment["CELERY_BROKER_URL"] = redis.url
        installation.migrate()
        assert "certificate verify failed" in installation.run("doctor", "--json", check=False).stdout


@pytest.mark.parametrize("name", ["right", *WRONG])
def test_amqp_is_spoken_only_to_the_right_certificate(certificates, name):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificates[name])

    def greeting(listener):
        with context.wrap_socket(listener.accept()[0], server_side=True) as client:
            return client.recv(4)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        listener.settimeout(60)
        heard = pool.submit(greeting, listener)
        with pytest.raises(OperationalError, match=WRONG.get(name)):  # this server never answers a greeting
            connect(f"amqps://127.0.0.1:{listener.getsockname()[1]}//")
    assert (heard.exception() is None and heard.result() == b"AMQP") == (name == "right")


def test_tls_that_would_check_no_name_is_refused():
    with pytest.raises(ImproperlyConfigured, match="amqps://"):
        tls_options("amqp://127.0.0.1//?ssl=1")
