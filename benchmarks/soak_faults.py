"""The soak's processes, and the faults that it can do to them."""

import signal
import threading
import uuid
from contextlib import suppress

import psutil

from tests.servers import wait_until

WORKERS = (("mixed", 6), ("threads", 8))


class Saboteur:
    def __init__(self, installation, database, chance):
        self.installation, self.database, self.chance = installation, database, chance
        self.lease = float(installation.environment["VIDIMA_LEASE_SECONDS"])
        self.workers = [self._start_worker(index) for index in range(len(WORKERS))]
        self.sweeper = installation.spawn("sweeper")
        self.due_kills = installation.home / "due-kills"
        self.due_kills.mkdir(exist_ok=True)
        self._waking = None

    def plan(self, count):
        shares = {self.kill_worker: 4, self.kill_pool_process: 2, self.pause_worker: 4, self.kill_sweeper: 1}
        shares |= {self.empty_broker: 3, self.kill_in_shared_commit: 2}
        shares |= {self.crash_database: 3, self.crash_broker: 1} if self.database else {self.kill_everything: 4}
        twenty = [fault for fault, share in shares.items() for _ in range(share)]
        rounds = (self.chance.sample(twenty, len(twenty)) for _ in range(count // len(twenty) + 1))
        return [fault for each in rounds for fault in each][:count]

    def kill_worker(self, index=None):
        index = self.chance.randrange(len(WORKERS)) if index is None else index
        self.workers[index].kill()
        self.workers[index] = self._start_worker(index)

    def restart_what_ended(self):
        """Restart ended processes. One exits if it loses its pool, or finds no database, while it starts."""
        for index, worker in enumerate(self.workers):
            if not worker.is_alive():
                self.kill_worker(index)
        if not self.sweeper.is_alive():
            self.kill_sweeper()

    def kill_pool_process(self):
        def pool():
            self.restart_what_ended()
            return self.workers[0].family()[1:]

        with suppress(psutil.NoSuchProcess):
            self.chance.choice(wait_until(pool, "the pool")).kill()

    def kill_in_shared_commit(self):
        """The flow's failpoint takes this file, and kills its process, in the next commit that threads share."""
        (self.due_kills / uuid.uuid4().hex).touch()

    def call_off_kills(self):
        """Returns how many were still waiting for a shared commit."""
        due = list(self.due_kills.iterdir())
        for each in due:
            each.unlink(missing_ok=True)
        return len(due)

    def pause_worker(self):
        """For two leases, while the soak goes on."""
        self.wait_until_all_are_awake()
        worker = self.chance.choice(self.workers)
        worker.signal_all(signal.SIGSTOP)
        self._waking = threading.Timer(2 * self.lease, worker.signal_all, [signal.SIGCONT])
        self._waking.start()

    def kill_sweeper(self):
        self.sweeper.kill()
        self.sweeper = self.installation.spawn("sweeper")

    def kill_everything(self):
        for index in range(len(WORKERS)):
            self.kill_worker(index)
        self.kill_sweeper()

    def empty_broker(self):
        self.installation.empty_broker()

    def crash_broker(self):
        self.installation.redis.stop()
        self.installation.redis.start()

    def crash_database(self):
        self.database.crash()
        self.database.start()

    def wait_until_all_are_awake(self):
        if self._waking:
            self._waking.join()

    def replace_workers(self):
        """Afterwards no attempt whose lease was revoked can still act."""
        for index, worker in enumerate(self.workers):
            worker.stop()
            self.workers[index] = self._start_worker(index)

    def _start_worker(self, index):
        pool, size = WORKERS[index]
        return self.installation.spawn("worker", "--pool", pool, "--workers", size)
