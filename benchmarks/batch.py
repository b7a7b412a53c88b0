"""Uploads a small and a large file of support messages in Chromium, and compares what a row costs in each.

    DATABASE_URL=postgres://... python -m benchmarks.batch SMALL.csv LARGE.csv

The small file runs before and after the large one. It needs redis-server, chromium and a PostgreSQL on this machine,
in which it makes a database of its own.
"""

import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import psycopg
from playwright.sync_api import expect, sync_playwright

from tests.browser import FLAGS, sign_in
from tests.installation import Installation, Process
from tests.servers import Redis, postgres_database
from tests.services import CHROMIUM
from vidima.examples.services import service_command

PASSWORD = "a long benchmark password"
WORKERS = 4
LEFT = """SELECT count(*) FROM vidima_workflow_batchrow r LEFT JOIN vidima_workflow_thread t ON t.id = r.thread_id
          WHERE r.batch_id = %s AND (r.state = 'not_started' OR t.status = 'running')"""


class Bench:
    def __init__(self, installation, up, database, page):
        self.installation, self.up, self.database, self.page = installation, up, database, page
        self._cpu = {}

    def one(self, sql, *values):
        return self.database.execute(sql, values).fetchone()[0]

    def cpu_seconds(self):
        """Of Vidima's processes, the example's service and this database's connections, those that ended included."""
        backends = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        ours = [member.pid for process in self.installation.processes for member in process.family()]
        for pid in [*ours, *(pid for (pid,) in self.database.execute(backends))]:
            with suppress(psutil.Error):
                self._cpu[pid] = sum(psutil.Process(pid).cpu_times()[:2])
        return sum(self._cpu.values())

    def worker_mib(self):
        """The mean resident size of the pool's processes."""
        return statistics.mean(child.memory_info().rss for child in self.up.child("worker").children()) / 2**20

    def upload(self, file):
        self.page.goto(f"{self.installation.url}/batches/new/?flow=support")
        self.page.get_by_label("File").set_input_files(file)
        self.page.get_by_role("button", name="Preview").click()
        start = self.page.get_by_role("button", name="Start")
        start.wait_for()
        if (again := self.page.get_by_label("Start them again")).count():  # the two files may share rows
            again.check()
        start.click()
        self.page.locator("#through").wait_for()
        return self.page.url.split("/")[-2]

    def single_thread(self, batch):
        before = self.page.url
        self.page.goto(f"{self.installation.url}/start/support/")
        self.page.get_by_label("Text").fill("How do I activate my card?")
        self.page.get_by_role("button", name="Start thread").click()
        self.page.wait_for_url("**/threads/*/")
        thread = "FROM vidima_workflow_thread WHERE id = %s", self.page.url.split("/")[-2]
        while (status := self.one(f"SELECT status {thread[0]}", thread[1])) == "running":
            time.sleep(0.1)
        took = self.one(f"SELECT status_since - created_at {thread[0]}", thread[1]).total_seconds()
        print(f"  a single thread: {status} in {took:.2f} s, with {self.one(LEFT, batch):,} rows to go")
        self.page.goto(before)

    def run(self, file, *, single_midway=False):
        began, cpu = time.monotonic(), self.cpu_seconds()
        batch = self.upload(file)
        size = self.one("SELECT size FROM vidima_workflow_batch WHERE id = %s", batch)
        print(f"{file.name}: {size:,} rows, uploaded, previewed and accepted in {time.monotonic() - began:.1f} s")
        tenths = 0
        while left := self.one(LEFT, batch):
            spent = self.cpu_seconds() - cpu
            if single_midway and (size - left) * 10 // size > tenths:
                tenths = (size - left) * 10 // size
                figures = (
                    f"{time.monotonic() - began:.0f} s, {spent:.0f} s of CPU, {self.worker_mib():.1f} MiB a worker"
                )
                print(f"  {size - left:,} rows: {figures}")
                if tenths == 5:
                    self.single_thread(batch)
            time.sleep(2 if left > 500 else 0.25)
        wall, spent = (time.monotonic() - began) / size, (self.cpu_seconds() - cpu) / size
        ends = """SELECT t.status, count(*) FROM vidima_workflow_thread t
                  JOIN vidima_workflow_batchrow r ON r.thread_id = t.id WHERE r.batch_id = %s GROUP BY 1"""
        print(f"  a row: {wall * 1000:.1f} ms, {spent * 1000:.1f} ms of CPU; {self.worker_mib():.1f} MiB a worker")
        print(f"  {dict(self.database.execute(ends, [batch]).fetchall())}; load {os.getloadavg()[0]:.1f}")
        return wall, spent


def set_up(stack):
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    installation = Installation(folder)
    url = stack.enter_context(postgres_database(os.environ["DATABASE_URL"]))
    installation.environment |= {"DATABASE_URL": url, "CELERY_BROKER_URL": stack.enter_context(Redis(folder)).url}
    del installation.environment["VIDIMA_LEASE_SECONDS"], installation.environment["VIDIMA_BACKOFF_SECONDS"]
    installation.use_flows("vidima.examples.support")
    stack.callback(installation.close)
    up = installation.up("--workers", WORKERS)
    service = Process(service_command(installation.home), folder / "service", env=installation.environment)
    installation.processes.append(service)
    installation.run("user", "add", "otto", "--role", "operator", "--password-stdin", input=PASSWORD)

    browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=CHROMIUM, args=FLAGS)
    page = browser.new_page()
    page.set_default_timeout(180_000)
    expect.set_options(timeout=180_000)
    sign_in(page, installation.url, "otto", PASSWORD)
    (warm_up := folder / "warm-up.csv").write_text("text\n" + "Where is my card?\n" * 5 * WORKERS)
    bench = Bench(installation, up, stack.enter_context(psycopg.connect(url, autocommit=True)), page)
    bench.run(warm_up)
    return bench


def main(small, large):
    with ExitStack() as stack:
        bench = set_up(stack)
        before, during, after = bench.run(small), bench.run(large, single_midway=True), bench.run(small)
    for index, measure in enumerate(("time", "CPU")):
        print(f"A large file's row takes {2 * during[index] / (before[index] + after[index]):.2f} times the {measure}.")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
