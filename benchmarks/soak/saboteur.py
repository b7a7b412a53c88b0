"""The soak's processes, and the faults that it does to them. A pause or an outage goes on while other faults come."""

import signal
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from django.db import InterfaceError, OperationalError, connection

from benchmarks.soak.flows import LEDGER
from benchmarks.soak.hooks import DUE_KILLS
from tests.installation import Process
from tests.servers import free_port
from workflow.config import config
from workflow.models import Branch

WORKERS = ("worker 0", "worker 1")
SITE = (*WORKERS, "sweeper", "web")


class Saboteur:
    def __init__(self, installation, popen, *, database, provider_port):
        self._installation, self._popen, self._database = installation, popen, database
        self._busy = installation.home / "provider-is-busy"
        self.web_port = free_port()
        self._commands = {
            **dict.fromkeys(WORKERS, ("-m", "vidima", "worker")),
            "sweeper": ("-m", "vidima", "sweeper"),
            "web": ("-m", "vidima", "web", "--port", self.web_port),
            "provider": (str(Path(__file__).with_name("provider.py")), provider_port, self._busy),
        }
        self._processes, self._outages, self._timers = {}, {}, []
        self._lock, self._starts = threading.Lock(), 0
        self.done, self.exits = [], []

    def __enter__(self):
        DUE_KILLS.mkdir()
        for name in self._commands:
            self._start(name)
        return self

    def __exit__(self, *_):
        self.wait_for_repairs()
        for process in self._processes.values():
            process.kill()

    def inflict(self, fault):
        worker, lease = WORKERS[fault.target], config().lease_seconds
        outage, pause = fault.length * lease / 4, (0.75 + fault.length) * lease
        redis, database = self._installation.redis, self._database
        {
            "kill a worker": lambda: self._restart(worker),
            "kill a shared process": lambda: self._kill_at_failpoint("shared", fault),
            "kill a process in a shared commit": lambda: self._kill_at_failpoint("shared", fault),
            "kill an isolated process": lambda: self._kill_at_failpoint("isolated", fault),
            "kill the sweeper": lambda: self._restart("sweeper"),
            "kill the web process": lambda: self._restart("web"),
            "kill every process": lambda: self._restart(*SITE),
            "crash PostgreSQL": lambda: self._take_away("database", database.crash, database.start, outage),
            "restart Redis": lambda: self._take_away("broker", redis.stop, redis.start, outage),
            "empty the broker": self._empty_broker,
            "pause a worker": lambda: self._pause(self._processes[worker].family(), pause),
            "pause a process of a pool": lambda: self._pause([self._busy_process(worker)], pause),
            "pause the sweeper": lambda: self._pause(self._processes["sweeper"].family(), pause),
            "pause the web process": lambda: self._pause(self._processes["web"].family(), pause),
            "kill the provider": lambda: self._take_away(
                "provider", lambda: self._processes.pop("provider").kill(), partial(self._start, "provider"), 4 * outage
            ),
            "make the provider refuse": lambda: self._take_away(
                "provider", self._busy.touch, self._busy.unlink, 4 * outage
            ),
        }[fault.kind]()
        self.done.append(fault)

    def due_kills(self):
        """The numbers of the faults whose failpoint no process has reached yet."""
        return {int(path.suffix[1:]) for path in DUE_KILLS.iterdir()}

    def restart_what_ended(self):
        for name in SITE:
            if not (process := self._processes[name]).is_alive():
                self.exits.append(f"{name}, with status {process.popen.returncode}: {process.stderr[-300:]}")
                print(f"Ended by itself: {self.exits[-1]}", file=sys.stderr)
                self._start(name)

    def kill_in_pool(self, pid):
        for member in (member for name in WORKERS for member in self._processes[name].family()[2:]):
            if member.pid == pid:
                _signal([member], signal.SIGKILL)

    def wait_for_repairs(self):
        for timer in self._timers:
            timer.join()

    def _start(self, name):
        with self._lock:
            self._starts += 1
            site = self._installation
            log = site.directory / "logs" / f"{name.split()[0]}-{self._starts}"
            log.parent.mkdir(exist_ok=True)
            command = [sys.executable, *self._commands[name]]
            self._processes[name] = Process(command, log, popen=self._popen, cwd=site.directory, env=site.environment)

    def _restart(self, *names):
        for name in names:
            self._processes[name].kill()
        for name in names:
            self._start(name)

    def _kill_at_failpoint(self, placement, fault):
        (DUE_KILLS / f"{placement}.{fault.variant}.{fault.number}").touch()

    def _take_away(self, service, stop, start, seconds):
        self._wait_until_back(service)
        stop()
        self._outages[service] = self._later(seconds, start)

    def _wait_until_back(self, service):
        if service in self._outages:
            self._outages.pop(service).join()

    def _empty_broker(self):
        self._wait_until_back("broker")
        self._installation.empty_broker()

    def _pause(self, processes, seconds):
        _signal(processes, signal.SIGSTOP)
        LEDGER.write("pause", values={"pids": [process.pid for process in processes]})
        self._later(seconds, partial(_signal, processes, signal.SIGCONT))

    def _busy_process(self, worker):
        """One that runs a step, if there is one. Otherwise the worker's newest."""
        try:
            running = set(map(pid_of, Branch.objects.filter(phase="running").values_list("worker", flat=True)))
        except (OperationalError, InterfaceError):
            connection.close()
            running = set()
        return max(self._processes[worker].family(), key=lambda process: (process.pid in running, process.pid))

    def _later(self, seconds, action):
        self._timers.append(timer := threading.Timer(seconds, action))
        timer.start()
        return timer


def pid_of(worker_name):
    return int(worker_name.split(":")[1])


def _signal(processes, signum):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signum)
