"""A real installation for tests of processes: its own home, database and broker, used through the command line.

The `installation` fixture is the embedded default in a run on SQLite, and PostgreSQL with Redis in a run on PostgreSQL.
"""

import atexit
import fcntl
import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path

import psutil
import psycopg
import pytest

from tests.forkserver import CHECKOUT, ForkServer
from tests.servers import Redis, copy_postgres_database, postgres_database, wait_until
from tests.services import POSTGRES_URL, require

ENVIRONMENT = {
    **{name: os.environ[name] for name in ("PATH", "HOME", "LANG", "PGPASSWORD") if name in os.environ},
    "PYTHONPATH": str(CHECKOUT),
}

# What each fork server adds to the one before it.
PRELOADS = {
    "libraries": [],
    "site": ["tests.preload"],
    "models": ["workflow.calls.providers", "pydantic_ai.models.openai"],
    "demo": ["pydantic_ai.mcp"],
}

_session, _starting = ExitStack(), threading.Lock()
atexit.register(_session.close)


@cache
def _fork_server(name):
    before = dict(zip(list(PRELOADS)[1:], PRELOADS, strict=False)).get(name)
    popen = _fork_server(before).popen if before else psutil.Popen
    return _session.enter_context(closing(ForkServer(ENVIRONMENT, preload=PRELOADS[name], popen=popen)))


def fork(command, *, env, **options):
    """Like `psutil.Popen`, from the fork server that has loaded the most of what the command needs."""
    is_ours = command[1:3] == ["-m", "vidima"] or command[1] == str(CHECKOUT / "manage.py")
    if not is_ours or {"DJANGO_SETTINGS_MODULE", "VIDIMA_OIDC_URL"} & env.keys():
        server = "libraries"
    elif command[3:5] == ["demo", "--port"]:
        server = "demo"
    elif "OPENAI_API_KEY" in env:
        server = "models"
    else:
        server = "site"
    with _starting:
        popen = _fork_server(server).popen
    return popen(command, env=env, **options)


class Process:
    """A running command, with its output in files."""

    def __init__(self, command, log, *, popen=psutil.Popen, input="", **options):
        self._stdout, self._stderr = log.with_suffix(".out"), log.with_suffix(".err")
        with tempfile.TemporaryFile("w+") as stdin, self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            stdin.write(input)
            stdin.seek(0)
            self.popen = popen(list(map(str, command)), stdin=stdin, stdout=stdout, stderr=stderr, **options)

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def wait_for_output(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.stdout)
            assert match or not ended, f"The command ended:\n{self.stderr}"
            return match

        return wait_until(found, f"the output {pattern!r}", seconds=240)  # the demo first runs all its samples

    def family(self):
        try:
            return [psutil.Process(self.popen.pid), *self.popen.children(recursive=True)] if self.is_alive() else []
        except psutil.NoSuchProcess:
            return []

    def is_alive(self):
        return self.popen.poll() is None

    def child(self, name):
        """The supervised `web`, `worker` or `sweeper`, if it is alive. Needs new interpreters."""
        for child in self.popen.children():
            with suppress(psutil.Error):
                if name in child.cmdline():
                    return child
        return None

    def signal_all(self, signum):
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signum)

    def stop(self):
        self.popen.terminate()
        return self.popen.wait(60)

    def kill(self):
        """SIGKILL to the command and to all its descendants."""
        family = self.family()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        self.popen.wait()
        wait_until_gone(family)


def wait_until_gone(processes):
    def is_gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(is_gone, processes)), "processes to end")


class Installation:
    def __init__(self, directory, popen=psutil.Popen):
        """Tests pass `fork`. Benchmarks need the default, which starts a new interpreter."""
        self._popen = popen
        self.directory, self.home = directory, directory / "home"
        self.command = [sys.executable, "-m", "vidima"]
        self.environment = {
            **ENVIRONMENT,
            "VIDIMA_HOME": str(self.home),
            "VIDIMA_LEASE_SECONDS": "3",
            "VIDIMA_BACKOFF_SECONDS": "0.1",
        }
        self.redis = None
        self.processes = []
        self._connections = {}

    def use_new_interpreters(self):
        self._popen = psutil.Popen

    def use_flows(self, *files):
        self.environment["VIDIMA_FLOWS"] = ",".join(map(str, files))

    def migrate(self):
        """Leave the installation as a first `vidima migrate` would, by copying the database and the key."""
        url = self.environment.get("DATABASE_URL")
        source = template(on_postgres=bool(url))
        shutil.copytree(source.home, self.home, dirs_exist_ok=True)
        if url:
            copy_postgres_database(POSTGRES_URL, source=source.environment["DATABASE_URL"], target=url)

    def run(self, *args, input="", check=True, cwd=None):
        return self._run([*self.command, *args], input=input, check=check, cwd=cwd)

    def run_python(self, code):
        """Run `code` with Django set up on this installation, and return what it prints."""
        return self._run([sys.executable, CHECKOUT / "manage.py", "shell", "--no-imports", "--command", code]).stdout

    def _run(self, command, *, input="", check=True, cwd=None):
        with tempfile.TemporaryDirectory() as logs:
            options = {"popen": self._popen, "cwd": cwd or self.directory, "env": self.environment}
            process = Process(command, Path(logs, "log"), input=input, **options)
            try:
                status = process.popen.wait(180)
            finally:
                process.kill()
            assert not check or status == 0, process.stderr
            return subprocess.CompletedProcess(command, status, process.stdout, process.stderr)

    def spawn(self, *args, lease=None):
        """A sweeper's `lease` is how long it waits, after its start or an outage, before it expires any."""
        log, environment = self.directory / f"{args[0]}-{len(self.processes)}", dict(self.environment)
        if lease:
            environment["VIDIMA_LEASE_SECONDS"] = str(lease)
        elif args[0] == "sweeper":
            environment.setdefault("VIDIMA_LEASE_SECONDS", "2")
        process = Process([*self.command, *args], log, popen=self._popen, cwd=self.directory, env=environment)
        self.processes.append(process)
        return process

    def crash(self, *processes):
        """Kill them with their descendants, and skip the rest of their leases."""
        pids = [member.pid for process in processes for member in process.family()]
        for process in processes:
            process.kill()
        theirs = " OR ".join(f"worker LIKE '%:{pid}:%'" for pid in pids)
        expire = "UPDATE vidima_workflow_branch SET due_at = CURRENT_TIMESTAMP"
        self.query(f"{expire} WHERE phase = 'running' AND ({theirs}) RETURNING 1")

    def up(self, *args, command="up"):
        """Start everything on a free port, and set `url` once it answers."""
        process = self.spawn(command, "--port", 0, "--workers", 2, *args)
        self.url = process.wait_for_output(r"http://localhost:\d+")[0]
        return process

    def demo(self):
        """Like `up`, and also set `passwords`, by username."""
        process = self.up("--no-history", command="demo")
        self.passwords = dict(re.findall(r"^ +(\w+) +([\w-]{12,})$", process.stdout, re.MULTILINE))
        return process

    def start(self, flow, values, *args):
        return self.run("start", flow, "--input", json.dumps(values), *args).stdout.strip()

    def show(self, thread):
        return json.loads(self.run("show", thread, "--json").stdout)

    def threads(self):
        return json.loads(self.run("list", "--json").stdout)

    def query(self, sql):
        """Rows straight from the database, for polling without the cost of a command."""
        if url := self.environment.get("DATABASE_URL"):
            return self._connection(url).execute(sql).fetchall()
        with closing(sqlite3.connect(self.home / "vidima.sqlite3", 60, isolation_level=None)) as database:
            return database.execute(sql).fetchall()

    def _connection(self, url):
        """Kept while it works, since a new one costs the server far more than a poll."""
        if url in self._connections:
            with suppress(psycopg.OperationalError):
                return self._connections[url].execute("SELECT").connection
        self._connections[url] = psycopg.connect(url, autocommit=True, prepare_threshold=None)
        return self._connections[url]

    def empty_broker(self):
        if self.redis:
            self.redis.flush()
        for message in self.home.glob("broker/*/*.json"):
            message.unlink(missing_ok=True)

    def wait_until_settled(self):
        """Wait until no thread is running."""
        running = "SELECT 1 FROM vidima_workflow_thread WHERE status = 'running'"
        wait_until(lambda: not self.query(running), "threads to settle", every=0.1)

    def close(self):
        for connection in self._connections.values():
            connection.close()
        for process in self.processes:
            process.kill()
            print(process.stderr, file=sys.stderr)  # pytest shows it if the test failed


def pytest_configure(config):
    """The first process of a run makes room for the templates, and its workers inherit the names."""
    if hasattr(config, "workerinput"):
        return
    os.environ["TESTS_TEMPLATES"] = _session.enter_context(tempfile.TemporaryDirectory(prefix="vidima-templates-"))
    if POSTGRES_URL:
        os.environ["TESTS_TEMPLATE_URL"] = _session.enter_context(postgres_database(POSTGRES_URL))


def template(*, on_postgres):
    """An installation on which `vidima migrate` has run, and nothing else. All workers of a run share it."""
    template = Installation(Path(os.environ["TESTS_TEMPLATES"], "postgres" if on_postgres else "sqlite"))
    template.directory.mkdir(exist_ok=True)
    if on_postgres:
        template.environment["DATABASE_URL"] = os.environ["TESTS_TEMPLATE_URL"]
    with (template.directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done := template.directory / "done").exists():
            template.run("migrate")
            done.touch()
    return template


@pytest.fixture
def installation(request, tmp_path):
    installation = Installation(tmp_path, fork)
    # On a loaded machine, a healthy worker could lose a short lease, or come to the end of a time slice.
    del installation.environment["VIDIMA_LEASE_SECONDS"]
    installation.environment["VIDIMA_SLICE_SECONDS"] = "600"
    with ExitStack() as stack:
        if POSTGRES_URL:
            require("redis", request.config)
            installation.redis = stack.enter_context(Redis(tmp_path))
            installation.environment["CELERY_BROKER_URL"] = installation.redis.url
            installation.environment["DATABASE_URL"] = stack.enter_context(postgres_database(POSTGRES_URL))
        stack.callback(installation.close)
        yield installation
