"""Each contender with a database and processes of its own."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import psycopg

from tests.installation import CHECKOUT, Installation
from tests.servers import Redis, postgres_database

PEERS = ["langgraph", "langgraph-checkpoint-postgres", "dbos", "psycopg[binary,pool]"]
CORES = 2
BACKENDS = """SELECT pid FROM pg_stat_activity
              WHERE datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"""


def peers_python(folder: Path) -> Path:
    """The peers live in an environment apart, since the project does not depend on them."""
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PEERS], check=True)
    return python


class Side:
    def __init__(self, stack: ExitStack, python, module: str, environment, processes: int = 1) -> None:
        self.database_url = environment.get("DATABASE_URL")
        self.site = self.up = None
        self._processes = []
        for _ in range(processes):
            command = [python, "-m", f"benchmarks.speed.{module}"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            process = stack.enter_context(subprocess.Popen(command, cwd=CHECKOUT, env=environment, **pipes))
            stack.callback(process.kill)
            assert process.stdout.readline() == "ready\n", f"{module} did not start"
            self._processes.append(process)

    def ask(self, do: str, processes: int = 1, **details):
        """The largest of the answers."""
        for process in self._processes[:processes]:
            print(json.dumps({"do": do, **details}), file=process.stdin)
        return max(json.loads(process.stdout.readline()) for process in self._processes[:processes])

    def seconds(self, kind: str, threads: int, steps: int, at_once: bool = False) -> float:
        shares = len(self._processes) if at_once else 1
        return self.ask("run", shares, kind=kind, threads=threads // shares, steps=steps, at_once=at_once)

    @contextmanager
    def resting(self):
        """Stop the sweeper, so that Vidima seals and indexes in its own time, and not in another contender's."""
        sweepers = [psutil.Process(self.up.child("sweeper").pid)] if self.up else []
        for sweeper in sweepers:
            sweeper.suspend()
        try:
            yield
        finally:
            for sweeper in sweepers:
                sweeper.resume()

    def cpu_seconds(self) -> tuple[float, float]:
        """So far, of this contender's processes and of its connections to a PostgreSQL on this machine."""
        with psycopg.connect(self.database_url) as database:
            backends = [psutil.Process(pid) for (pid,) in database.execute(BACKENDS)]
        own = [psutil.Process(process.pid) for process in self._processes] + (self.up.family() if self.up else [])
        return tuple(sum(sum(process.cpu_times()[:2]) for process in group) for group in (own, backends))

    def connections(self) -> int:
        with psycopg.connect(self.database_url) as database:
            return len(database.execute(BACKENDS).fetchall())

    def memory_mib(self) -> float:
        """Of all that `vidima up` runs, or of a peer's processes. Shared pages are counted once."""
        family = self.up.family() if self.up else [psutil.Process(process.pid) for process in self._processes]
        return sum(process.memory_full_info().pss for process in family) / 2**20

    def stored_bytes(self) -> int:
        """Tables, indexes and all, without the dead rows that updates leave until a vacuum."""
        with psycopg.connect(self.database_url, autocommit=True) as database:
            tables = database.execute("SELECT relid::regclass::text FROM pg_stat_user_tables").fetchall()
            database.execute(f"VACUUM {', '.join(name for (name,) in tables)}")
            return int(
                database.execute("SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables").fetchone()[0]
            )


def peer(stack: ExitStack, server: str, python: Path, module: str, **variables: str) -> Side:
    environment = {"PATH": os.environ["PATH"], "DATABASE_URL": stack.enter_context(postgres_database(server))}
    return Side(stack, python, module, environment | variables, processes=CORES)


def vidima(stack: ExitStack, server: str | None, *up_options: str, **variables: str) -> Side:
    """`vidima up` at its defaults: on PostgreSQL and Redis, or with no `server` on the embedded default."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    site = Installation(folder)
    del site.environment["VIDIMA_LEASE_SECONDS"], site.environment["VIDIMA_BACKOFF_SECONDS"]
    site.environment |= {"VIDIMA_FLOWS": "benchmarks.speed.flows", **variables}
    if server:
        site.environment["DATABASE_URL"] = stack.enter_context(postgres_database(server))
        site.environment["CELERY_BROKER_URL"] = stack.enter_context(Redis(folder)).url
    stack.callback(site.close)
    up = site.spawn("up", "--port", 0, *up_options)
    up.wait_for_output("Vidima is at")
    environment = site.environment | {"DJANGO_SETTINGS_MODULE": "vidima.settings"}
    side = Side(stack, sys.executable, "with_vidima", environment, processes=CORES)
    if server:
        side.ask("announce")
    side.site, side.up = site, up
    return side
