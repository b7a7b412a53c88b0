"""Restarts child processes that die, and stops them when the supervisor ends, even by SIGKILL."""

import logging
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, Self

logger = logging.getLogger(__name__)

GRACE_SECONDS = 30
FIRST_PAUSE, LONGEST_PAUSE = 0.2, 15.0

# Leads the children's process group. Its input closes when the supervisor dies, even by SIGKILL, and it ends the group.
GUARD = ["/bin/sh", "-c", "trap '' HUP INT TERM; read -r _; kill -s KILL 0"]


@dataclass
class Child:
    name: str
    command: Sequence[str]
    inherits: Sequence[int] = ()


class Running:
    """The current process of a child, and when to restart it."""

    def __init__(self, child: Child, group: int) -> None:
        self.child, self._group = child, group
        self._pause = FIRST_PAUSE
        self.replaced: list[subprocess.Popen[bytes]] = []  # earlier processes, which are finishing their work
        self._start()

    def _start(self) -> None:
        self.process = subprocess.Popen(
            self.child.command, stdin=subprocess.DEVNULL, process_group=self._group, pass_fds=self.child.inherits
        )
        self._started_at = time.monotonic()
        self._restart_at: float | None = None

    def restart(self) -> None:
        self.process.terminate()
        self.replaced.append(self.process)
        self._pause = FIRST_PAUSE
        self._start()

    def keep_alive(self) -> None:
        now = time.monotonic()
        self.replaced = [process for process in self.replaced if process.poll() is None]
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
        elif (status := self.process.poll()) is not None:
            if now - self._started_at > LONGEST_PAUSE:
                self._pause = FIRST_PAUSE
            how = f"signal {-status}" if status < 0 else f"status {status}"
            logger.warning("The %s process ended with %s. It restarts in %.1f s.", self.child.name, how, self._pause)
            self._restart_at = now + self._pause
            self._pause = min(self._pause * 2, LONGEST_PAUSE)


class Supervisor:
    """Starts children in order and stops them in reverse. SIGTERM or Ctrl-C stops them; a second one kills them."""

    def __init__(self, children: Sequence[Child]) -> None:
        self._children = children

    def __enter__(self) -> Self:
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.default_int_handler)
        self._guard = subprocess.Popen(GUARD, stdin=subprocess.PIPE, process_group=0)
        self._running = [Running(child, self._guard.pid) for child in self._children]
        return self

    def run_until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._restart_dead()

    def run(self) -> NoReturn:
        while True:
            self._restart_dead()

    def restart(self) -> None:
        """Start each child anew. Its present process finishes what it is doing, and then ends."""
        for running in self._running:
            running.restart()

    def keep_alive(self) -> None:
        for running in self._running:
            running.keep_alive()

    def _restart_dead(self) -> None:
        self.keep_alive()
        time.sleep(FIRST_PAUSE)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> bool:
        deadline = time.monotonic() + GRACE_SECONDS
        with suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
            for running in reversed(self._running):
                running.process.terminate()
                for process in (running.process, *running.replaced):
                    try:
                        process.wait(3)
                    except subprocess.TimeoutExpired:
                        logger.warning("Waiting for the %s to finish. Ctrl-C ends it at once.", running.child.name)
                        process.wait(deadline - time.monotonic())
        self._guard.communicate()
        for running in self._running:
            running.process.kill()
            running.process.wait()
        return kind is KeyboardInterrupt
