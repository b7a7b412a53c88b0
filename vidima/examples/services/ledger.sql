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
