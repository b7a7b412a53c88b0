"""Starts Python programs by forking a process that has already imported most modules, which saves most of a start.

Each program is a real process with its own environment, folder, streams and settings.
"""

import atexit
import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

import psutil
from django.conf import settings
from django.db import connections

CHECKOUT = Path(__file__).resolve().parents[1]

# Importing these reads no setting.
MODULES = """
    celery.app.base celery.apps.worker celery.concurrency.prefork celery.contrib.django.task celery.worker.consumer
    click cryptography.hazmat.primitives.serialization cryptography.x509 django.contrib.admin django.core.management
    django.core.servers.basehttp django.db.migrations.executor django.db.models django.forms django.test
    django.views.generic fido2.server httpx2 jinja2 kombu.transport.redis psycopg pydantic_settings requests
    django.contrib.auth.hashers django.contrib.auth.password_validation django.contrib.sessions.backends.db
    django.core.management.commands.shell django.db.backends.postgresql.base django.db.backends.sqlite3.base
    celery.app.routes celery.backends.base celery.events.dispatcher celery.events.receiver celery.worker.loops
    celery.worker.strategy kombu.matcher uvicorn.loops.auto uvicorn.protocols.http.h11_impl whitenoise.base
    networkx prometheus_client regex rich.progress uvicorn
    vidima.cli.base vidima.public workflow.drawing workflow.runtime.executor workflow.runtime.registry
    workflow.signing.keys workflow.simulation.simulation
""".split()  # noqa: SIM905


class ForkServer:
    def __init__(self, environment, *, preload=(), popen=psutil.Popen):
        """`preload` names further modules. They may read settings, if every program is to have the same.

        With the `popen` of another server, this one begins with all that the other has imported.
        """
        self._environment = environment
        self._socket, theirs = socket.socketpair()
        with theirs:
            streams = {"stdin": theirs, "stdout": sys.__stdout__, "stderr": sys.__stderr__}
            self._server = popen([sys.executable, "-m", __name__, *preload], cwd=CHECKOUT, env=environment, **streams)

    def popen(self, command, *, cwd, env, stdin, stdout, stderr):
        """Like `psutil.Popen`, with files as streams. A command that needs a new interpreter gets one."""
        is_program = command[0] == sys.executable and (command[1] == "-m" or command[1].endswith(".py"))
        if not is_program or _interpreter_settings(env) != _interpreter_settings(self._environment):
            return psutil.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=stdout, stderr=stderr)
        channel, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"."], [each.fileno() for each in (theirs, stdin, stdout, stderr)])
        return ForkedProcess(channel, {"arguments": command[1:], "cwd": str(cwd), "env": env})

    def close(self):
        self._socket.close()
        self._server.wait()


def _interpreter_settings(environment):
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LANG", "LC_", "TZ"))}


class ForkedProcess(psutil.Process):
    """The channel gives the process id, takes the request, and later gives the exit status."""

    def __init__(self, channel, request):
        self._channel, self.returncode = channel, None
        super().__init__(int(channel.recv(32)))
        channel.sendall(json.dumps(request, default=str).encode())
        channel.shutdown(socket.SHUT_WR)

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._channel], [], [], timeout)[0]:
            with self._channel:
                self.returncode = int(self._channel.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise psutil.TimeoutExpired(timeout, self.pid)
        return self.returncode


def _serve():
    """Fork for each request until the tests end. The forked process runs its program, and exits."""
    del sys.path[0]  # the checkout, which `-m` put there
    gc.disable()
    for name in MODULES:
        import_module(name)
    assert sys.modules["workflow.config"]._current is None, "Each program must read its own settings."
    for name in sys.argv[1:]:
        import_module(name)
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 4)[1]:
            if os.fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
        else:
            return
    request = _fork_program(*descriptors)
    if request["arguments"][:2] == ["-m", "vidima"] and request["arguments"][2:3] in (["up"], ["demo"]):
        request = _fork_spares() or request
    try:
        _run(**request)
    except SystemExit as exit:
        if not isinstance(exit.code, int | None):
            raise
        _exit(exit.code or 0)
    _exit(0)


def _exit(status):
    """As Python does, but without freeing each module, which would first copy the memory shared with the server."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    if settings.configured:
        connections.close_all()  # SQLite then removes its write-ahead log
    os._exit(status)


def _fork_program(channel, *streams):
    """Return the request in a child process. This process stays behind to report the child's exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        os.write(channel, b"%d" % pid)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the test may have stopped listening
        os.write(channel, b"%d" % status)
        os._exit(0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    with os.fdopen(channel) as request:
        return json.load(request)


def _fork_spares():
    """Fork the supervisor's first children now, before it has any state. Returns a request in each child that gets one.

    Each then starts as a new interpreter would, but its command line is the server's.
    """
    spares = []
    for _ in ("worker", "sweeper", "web"):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for channel in (ours, *(channel for _, channel in spares)):
                channel.close()
            return _await_request(theirs)
        theirs.close()
        spares.append((pid, ours))

    class Popen(subprocess.Popen):
        def __init__(self, args, **options):
            self._options = options
            super().__init__(args, **options)

        def _execute_child(self, args, *more):
            if not spares or args[:3] != [sys.executable, "-m", "vidima"]:
                return super()._execute_child(args, *more)
            (self.pid, channel), self._child_created = spares.pop(), True
            os.setpgid(self.pid, self._options["process_group"])
            inherited = list(self._options["pass_fds"])
            with channel:
                socket.send_fds(channel, [b"."], inherited)
                request = {"arguments": args[1:], "cwd": str(Path.cwd()), "env": dict(os.environ)}
                channel.sendall(json.dumps([request, inherited]).encode())
            return None

    subprocess.Popen = Popen
    return None


def _await_request(channel):
    with channel, channel.makefile() as rest:
        is_wanted, descriptors, *_ = socket.recv_fds(channel, 1, 1)
        if not is_wanted:
            os._exit(0)
        request, numbers = json.load(rest)
    for descriptor, number in zip(descriptors, numbers, strict=True):
        if descriptor != number:
            os.dup2(descriptor, number)
            os.close(descriptor)
    return request


def _run(arguments, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _serve()
