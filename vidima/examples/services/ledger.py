"""What the service has paid, mailed and released. It is apart from Vidima's database, as a provider's would be."""

import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

Row = dict[str, Any]

SCHEMA = """
PRAGMA journal_mode = DELETE; -- with many connections, WAL has a bug in most versions: see workflow/sqlite.py
PRAGMA user_version = 1;
CREATE TABLE IF NOT EXISTS payments (
    id INTEGER PRIMARY KEY,
    reference TEXT NOT NULL,
    ticket TEXT NOT NULL,
    amount_usd TEXT NOT NULL,
    at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
);
CREATE INDEX IF NOT EXISTS payments_by_reference ON payments (reference);
CREATE TABLE IF NOT EXISTS mail (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    ticket TEXT NOT NULL,
    text TEXT NOT NULL,
    at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
);
CREATE TABLE IF NOT EXISTS releases (
    id INTEGER PRIMARY KEY,
    reference TEXT NOT NULL,
    package TEXT NOT NULL,
    version TEXT NOT NULL,
    sha256 TEXT NOT NULL,
    at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ'))
);
"""


class KeyReused(Exception):
    """An idempotency key came back with a different message."""


class Ledger:
    def __init__(self, path: Path) -> None:
        self._path = path
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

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
