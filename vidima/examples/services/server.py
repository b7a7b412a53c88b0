"""The service's HTTP interface.

POST /payments   {reference, ticket, amount_usd}; never de-duplicated
POST /mail       {ticket, text}; de-duplicated by the Idempotency-Key header
POST /releases   {reference, package, version, source}; never de-duplicated
POST /outages    {package}; its next release is hung up on, with nothing published and no answer
GET  /releases   all of them, or those of ?reference=
GET  /payments   all of them, or those of ?reference=
GET  /mail
GET  /           payments and mail
"""

import json
from contextlib import suppress
from decimal import Decimal
from hashlib import sha256
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from pydantic import BaseModel, Field, ValidationError

from .address import publish_url, published_url, url_file
from .ledger import KeyReused, Ledger

HOST = "127.0.0.1"
MAX_BODY_BYTES = 1024 * 1024

Answer = tuple[HTTPStatus, object]


class Payment(BaseModel):
    reference: str = Field(min_length=1)
    ticket: str
    amount_usd: Decimal = Field(gt=0, max_digits=12, decimal_places=2)


class Mail(BaseModel):
    ticket: str
    text: str = Field(min_length=1)


class Outage(BaseModel):
    package: str = Field(min_length=1)


class Release(BaseModel):
    reference: str = Field(min_length=1)
    package: str = Field(min_length=1)
    version: str = Field(min_length=1)
    source: str


class HangUp(Exception):
    pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    daemon_threads = False  # closing waits for the requests under way

    def __init__(self, port: int, ledger: Ledger) -> None:
        super().__init__((HOST, port), Handler)
        self.ledger = ledger
        self.outages: set[str] = set()
        self.url = f"http://{HOST}:{self.server_port}"


def listen(home: Path) -> Server:
    """Bind the port of the last run if it is free, or else any, and publish the URL."""
    folder = url_file(home).parent
    folder.mkdir(parents=True, exist_ok=True)
    ledger = Ledger(folder / "ledger.sqlite3")
    server = None
    with suppress(OSError, ValueError):
        server = Server(urlsplit(published_url(home) or "").port or 0, ledger)
    server = server or Server(0, ledger)
    publish_url(home, server.url)
    return server


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 5  # an idle connection must not hold up a shutdown

    def do_GET(self) -> None:
        self._answer(*self._read())

    def do_POST(self) -> None:
        try:
            self._answer(*self._write())
        except ValidationError as error:
            problems = (": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            self._answer(HTTPStatus.BAD_REQUEST, {"error": "; ".join(problems)})
        except KeyReused as error:
            self._answer(HTTPStatus.CONFLICT, {"error": str(error)})
        except HangUp:
            self.close_connection = True

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """The ledger is the log."""

    def _read(self) -> Answer:
        ledger = self.server.ledger
        url = urlsplit(self.path)
        reference = dict(parse_qsl(url.query, keep_blank_values=True)).get("reference")
        match url.path:
            case "/":
                return HTTPStatus.OK, {"payments": ledger.payments(), "mail": ledger.mail()}
            case "/payments":
                return HTTPStatus.OK, ledger.payments(reference)
            case "/releases":
                return HTTPStatus.OK, ledger.releases(reference)
            case "/mail":
                return HTTPStatus.OK, ledger.mail()
        return HTTPStatus.NOT_FOUND, {"error": "No such resource."}

    def _write(self) -> Answer:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            return HTTPStatus.BAD_REQUEST, {"error": f"Give a Content-Length of at most {MAX_BODY_BYTES}."}
        body = self.rfile.read(int(length))
        # A web page can post a form to loopback, but not JSON.
        if self.headers.get_content_type() != "application/json":
            return HTTPStatus.UNSUPPORTED_MEDIA_TYPE, {"error": "Send application/json."}
        match self.path, self.headers.get("Idempotency-Key"):
            case "/payments", _:
                payment = Payment.model_validate_json(body)
                return HTTPStatus.CREATED, self.server.ledger.pay(payment.reference, payment.ticket, payment.amount_usd)
            case "/releases", _:
                return self._publish(Release.model_validate_json(body))
            case "/outages", _:
                self.server.outages.add(Outage.model_validate_json(body).package)
                return HTTPStatus.CREATED, {}
            case "/mail", str(key) if key:
                mail = Mail.model_validate_json(body)
                return HTTPStatus.CREATED, self.server.ledger.send(key, mail.ticket, mail.text)
            case "/mail", _:
                return HTTPStatus.BAD_REQUEST, {"error": "Give an Idempotency-Key."}
        return HTTPStatus.NOT_FOUND, {"error": "No such resource."}

    def _publish(self, release: Release) -> Answer:
        if release.package in self.server.outages:
            self.server.outages.discard(release.package)
            raise HangUp
        digest = sha256(release.source.encode()).hexdigest()
        return HTTPStatus.CREATED, self.server.ledger.publish(
            release.reference, release.package, release.version, digest
        )

    def _answer(self, status: HTTPStatus, value: object) -> None:
        body = json.dumps(value, indent=2).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
