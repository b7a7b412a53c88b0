"""The example service's server, and its ledger, which is a database apart from Vidima's.

POST /payments   {reference, ticket, amount_usd}; never de-duplicated
POST /mail       {ticket, text}; de-duplicated by the Idempotency-Key header
POST /releases   {reference, package, version, source}; never de-duplicated
POST /outages    {package}; the next release of it closes the connection, with nothing published
GET  /releases   all of them, or those of ?reference=
GET  /payments   all of them, or those of ?reference=
GET  /mail
GET  /           payments and mail
"""

import json
import signal
import sqlite3
from contextlib import closing, suppress
from decimal import Decimal
from hashlib import sha256
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import click
from pydantic import BaseModel, Field, ValidationError

from . import publish_url, published_url, url_file

HOST = "127.0.0.1"
MAX_BODY_BYTES = 1024 * 1024

Answer = tuple[HTTPStatus, object]
Row = dict[str, Any]


class KeyReused(Exception):
    """An idempotency key came back with a different message."""


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as db:
            db.executescript(Path(__file__).with_name("ledger.sql").read_text())

    def pay(self, reference: str, ticket: str, amount_usd: Decimal) -> Row:
        """Pays every time it is asked, even for a known reference, so that a repeated payment would show."""
        insert = "INSERT INTO payments (reference, ticket, amount_usd) VALUES (?, ?, ?) RETURNING *"
        return self._run(insert, reference, ticket, f"{amount_usd:.2f}")[0]

    def send(self, key: str, ticket: str, text: str) -> Row:
        self._run("INSERT INTO mail (key, ticket, text) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", key, ticket, text)
        sent = self._run("SELECT * FROM mail WHERE key = ?", key)[0]
        if (sent["ticket"], sent["text"]) != (ticket, text):
            raise KeyReused("This Idempotency-Key was used for a different message.")
        return sent

    def publish(self, reference: str, package: str, version: str, sha256: str) -> Row:
        """Like a payment, it is never de-duplicated."""
        insert = "INSERT INTO releases (reference, package, version, sha256) VALUES (?, ?, ?, ?) RETURNING *"
        return self._run(insert, reference, package, version, sha256)[0]

    def payments(self, reference: str | None = None) -> list[Row]:
        if reference is None:
            return self._run("SELECT * FROM payments ORDER BY id")
        return self._run("SELECT * FROM payments WHERE reference = ? ORDER BY id", reference)

    def mail(self) -> list[Row]:
        return self._run("SELECT * FROM mail ORDER BY id")

    def releases(self, reference: str | None = None) -> list[Row]:
        if reference is None:
            return self._run("SELECT * FROM releases ORDER BY id")
        return self._run("SELECT * FROM releases WHERE reference = ? ORDER BY id", reference)

    def _run(self, statement: str, *values: str) -> list[Row]:
        with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(statement, values)]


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
    try:
        server = Server(urlsplit(published_url(home) or "").port or 0, ledger)
    except (OSError, ValueError):  # the port is taken, or the file is damaged
        server = Server(0, ledger)
    publish_url(home, server.url)
    return server


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 5  # an idle connection must not hold up a shutdown

    def do_GET(self) -> None:
        self._answer(*self._read())

    def do_POST(self) -> None:
        try:
            if answer := self._write():
                self._answer(*answer)
        except ValidationError as error:
            problems = (": ".join([*map(str, problem["loc"]), problem["msg"]]) for problem in error.errors())
            self._answer(HTTPStatus.BAD_REQUEST, {"error": "; ".join(problems)})
        except KeyReused as error:
            self._answer(HTTPStatus.CONFLICT, {"error": str(error)})

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Requests are not logged: the ledger records them."""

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

    def _write(self) -> Answer | None:
        """None closes the connection without an answer."""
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

    def _publish(self, release: Release) -> Answer | None:
        if release.package in self.server.outages:
            self.server.outages.discard(release.package)
            return None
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


@click.command()
@click.option("--home", required=True, type=click.Path(file_okay=False, path_type=Path), help="Vidima's home folder.")
def main(home: Path) -> None:
    """Run the examples' payments, mail and package registry on loopback."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), listen(home) as server:
        server.serve_forever()


if __name__ == "__main__":
    main()
