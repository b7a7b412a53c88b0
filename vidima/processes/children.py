"""The processes of a worker's pool, and the fork server that starts them.

The worker's own process has threads, connections and locks, which a fork would copy in mid-use. So it forks the server
once, when it has loaded the flows, and the server forks each child. That takes a few milliseconds.
"""

import ctypes
import gc
import logging
import mmap
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

from celery import Celery, signals
from celery.app.trace import build_tracer
from django.db import connections

from vidima.processes.worker import drop_stale_connections
from workflow import worker
from workflow.calls.models import preload_providers
from workflow.errors import cause_of
from workflow.leases import Heartbeat, keeper
from workflow.machine.enums import Placement
from workflow.machine.state import Handover
from workflow.store.lending import lend_connections

MAX_CHILDREN = 4096
MAX_OPEN_FILES = 65_536
OBJECTS_PER_COLLECTION = 20_000  # with the usual 700, most of a collection goes to steps that are still running
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)

logger = logging.getLogger("vidima.pool")


class Status(ctypes.Structure):
    """What a child and the pool share in memory."""

    _fields_ = (("pid", ctypes.c_int), ("is_draining", ctypes.c_bool), ("heartbeat", Heartbeat))
    pid: int
    is_draining: bool  # it finishes its steps, and claims no others
    heartbeat: Heartbeat


class Order(NamedTuple):
    """From the pool to a child. None in its place tells the child to exit."""

    number: int
    call: Callable[[], object]
    placement: Placement


class Report(NamedTuple):
    """From a child to the pool. With just its number, it says that the order is done."""

    number: int
    handover: Handover | None = None
    is_stuck: bool = False


def drive(thread_id: UUID) -> None:
    """The order for a thread that came without a message."""
    drop_stale_connections()
    worker.drive_thread(thread_id)


class ForkServer:
    def __init__(self, app: Celery, hostname: str) -> None:
        for name, task in app.tasks.items():  # Celery does this only after it has started the pool
            task.__trace__ = build_tracer(name, task, app.loader, hostname, app=app)
        self.statuses = (Status * MAX_CHILDREN).from_buffer(mmap.mmap(-1, ctypes.sizeof(Status) * MAX_CHILDREN))

    def start(self, *, closing: Iterable[Connection] = ()) -> None:
        self._socket, theirs = socket.socketpair()
        arguments = theirs, self.statuses, [self._socket, *closing]
        self._process = multiprocessing.get_context("fork").Process(target=_serve_forks, args=arguments)
        self._process.start()
        theirs.close()

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def fork(self, index: int, name: str, placement: Placement) -> Connection:
        """Returns at once. Orders wait in the connection for the child, and it is closed if the child cannot start."""
        ours, theirs = multiprocessing.Pipe()
        request = f"{index} {name} {placement}".encode().ljust(64)
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._socket, [request], [theirs.fileno()])
        return ours

    def stop(self) -> None:
        """The server kills the children that are left, as it does when the worker dies."""
        self._socket.close()
        self._process.join()


def _serve_forks(requests: socket.socket, statuses: Any, inherited: Iterable[socket.socket | Connection]) -> None:
    def reap(*_: object) -> None:
        # Another signal may run this again halfway, so it does not wait for a particular child.
        with suppress(ChildProcessError):  # none is left
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                children.discard(pid)

    for each in inherited:
        each.close()
    children: set[int] = set()
    _prepare_for_forks()
    signal.signal(signal.SIGCHLD, reap)
    while descriptors := (request := socket.recv_fds(requests, 64, 1))[1]:
        index, name, placement = request[0].decode().split()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        with Connection(descriptors[0]) as pool:
            if not (pid := os.fork()):
                requests.close()
                _Child(pool, statuses[int(index)], name).run(Placement(placement))
        children.add(pid)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    for pid in children:
        os.kill(pid, signal.SIGKILL)


def _prepare_for_forks() -> None:
    # A signal to the whole process group reaches the worker too, which then stops its children in order.
    for signum in (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(signum, lambda *_: None)  # not SIG_IGN, which a program that a node starts would inherit
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < MAX_OPEN_FILES:  # each call in flight has a socket
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 <= hard < MAX_OPEN_FILES else MAX_OPEN_FILES, hard))
    preload_providers()
    sys.stdout.flush()
    gc.freeze()  # a collection would write to every object, and so copy the memory that the children share


class _Child:
    def __init__(self, pool: Connection, status: Status, name: str) -> None:
        self._pool, self._status = pool, status
        self._name = worker.process_name(name)
        self._sending = threading.Lock()

    def run(self, placement: Placement) -> NoReturn:
        """A shared process runs each order in a free thread. An isolated one runs one at a time, in its main thread."""
        try:
            self._set_up(placement)
            threads = ThreadPoolExecutor(sys.maxsize, "vidima-node")  # the pool limits how many run
            with suppress(EOFError, ConnectionError):  # the worker has died
                while order := self._pool.recv():
                    if placement == Placement.SHARED:
                        threads.submit(Context().run, self._carry_out_in_thread, order)
                    else:
                        self._carry_out(order)
            signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=0)
            sys.stdout.flush()
        except BaseException:
            logger.exception("A process of the pool failed.")
        finally:
            os._exit(0)

    def _set_up(self, placement: Placement) -> None:
        self._status.pid = os.getpid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for signum in STOP_SIGNALS:
            signal.signal(signum, self._drain)
            signal.siginterrupt(signum, False)  # a system call in a C library goes on
        os.register_at_fork(after_in_child=self._leave_pool)
        keeper.start(self._status.heartbeat)
        signals.worker_process_init.send(sender=None)
        if placement == Placement.SHARED:
            lend_connections()
            gc.set_threshold(OBJECTS_PER_COLLECTION)

    def _drain(self, *_: object) -> None:
        self._status.is_draining = True

    def _leave_pool(self) -> None:
        """In a process that a node forks."""
        self._pool.close()
        for signum in STOP_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)

    def _carry_out_in_thread(self, order: Order) -> None:
        try:
            self._carry_out(order)
        finally:
            connections.close_all()

    def _carry_out(self, order: Order) -> None:
        slot = worker.Slot(
            process=self._name,
            placement=order.placement,
            is_draining=lambda: self._status.is_draining,
            hand_over=lambda handover: self._report(Report(order.number, handover)),
            on_stuck=partial(self._report, Report(order.number, is_stuck=True)),
        )
        worker.current_slot.set(slot)
        try:
            order.call()
        except Exception as error:
            logger.error("A thread could not be run (%s); the sweeper will send it again.", cause_of(error))
        finally:
            self._report(Report(order.number))

    def _report(self, report: Report) -> None:
        with self._sending, suppress(ConnectionError):  # the pool has let this process go
            self._pool.send(report)
