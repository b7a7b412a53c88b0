"""Servers and databases that belong to one test."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import redis

_ports, _reservations = iter(range(20_000, 32_000)), []


def wait_until(condition, what, *, seconds=90, every=0.05):
    """Return the first true value of `condition()`. `what` ends the sentence "Gave up waiting for"."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"Gave up waiting for {what}"
        time.sleep(max(every, min(waited / 10, 0.5)))  # on a loaded machine, polls would slow what they wait for
    return value


def free_port():
    """A port that stays free: the system gives out none so low, and other test processes find it reserved."""
    return next(filter(_reserve, _ports))


def _reserve(port):
    """Holds the UDP port of that number, until this process ends."""
    reservation = socket.socket(type=socket.SOCK_DGRAM)
    try:
        reservation.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        reservation.close()
        return False
    _reservations.append(reservation)
    return True


def accepts_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    """A Redis server that keeps nothing, so that stopping it also empties it."""

    def __init__(self, directory, *, certificate=None):
        """With `certificate`, a file that also holds its key, the server speaks TLS alone."""
        self._directory, self._port, self._process = directory, free_port(), None
        self._listening = ["--port", str(self._port)]
        if certificate:
            self._listening = ["--port", "0", "--tls-port", str(self._port), "--tls-auth-clients", "no"]
            self._listening += ["--tls-cert-file", certificate, "--tls-key-file", certificate]
        self.url = f"{'rediss' if certificate else 'redis'}://127.0.0.1:{self._port}/0"

    def start(self):
        command = ["redis-server", "--bind", "127.0.0.1", *self._listening, "--save", ""]
        self._process = subprocess.Popen(command, cwd=self._directory, stdout=subprocess.DEVNULL)
        wait_until(lambda: accepts_connections(self._port), "Redis")

    def flush(self):
        with redis.Redis.from_url(self.url) as client:
            client.flushall()

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


class Postgres:
    """A PostgreSQL server that may be crashed. It refuses to run as root, so root runs it as `postgres`."""

    def __init__(self):
        self._port, self._user = free_port(), "postgres" if os.geteuid() == 0 else None
        self.url = f"postgres://postgres@127.0.0.1:{self._port}/postgres"

    def start(self):
        options = f"-p {self._port} -k {self._folder} -c listen_addresses=127.0.0.1"
        self._run("pg_ctl", "start", "--wait", "--log", "log", "--options", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--mode", "immediate")

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="vidima-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self._run(
            "initdb", "--username", "postgres", "--auth", "trust", "--encoding", "UTF8", "--no-locale", "--no-sync"
        )
        self.start()
        return self

    def __exit__(self, *_):
        if (self._folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self._folder)

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "--pgdata", "data", *arguments]
        subprocess.run(command, cwd=self._folder, user=self._user, stdout=subprocess.DEVNULL, check=True)


def postgres_programs():
    """The folder of the server's programs, which Debian keeps off PATH. None if they are not installed."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def postgres_database(server_url):
    """The URL of a new, empty database."""
    name = f"vidima_test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            server.execute(f"DROP DATABASE {name} WITH (FORCE)")


def copy_postgres_database(server_url, *, source, target):
    """Replace the database at the URL `target`. Nothing may be connected to either."""
    source, target = (urlsplit(url).path.lstrip("/") for url in (source, target))
    with psycopg.connect(server_url, autocommit=True) as server:
        server.execute(f"DROP DATABASE {target}")
        server.execute(f"CREATE DATABASE {target} TEMPLATE {source}")
