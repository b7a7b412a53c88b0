import re

import pytest

from tests.installation import Installation, fork
from tests.servers import Postgres, postgres_programs, wait_until
from vidima.processes.web import is_healthy


@pytest.mark.postgres
@pytest.mark.skipif(not postgres_programs(), reason="needs PostgreSQL's server programs")
def test_processes_wait_for_a_database_that_is_down_when_they_start(tmp_path):
    site = Installation(tmp_path, fork)
    with Postgres() as server:
        site.environment["DATABASE_URL"] = server.url.replace("postgres@", "postgres:hunter2@")
        site.run("migrate")
        server.crash()
        try:
            commands = [("worker", "--workers", 1), ("sweeper",), ("web", "--port", 0), ("sweeper",)]
            *waiting, stopped = processes = [site.spawn(*command) for command in commands]
            wait_until(lambda: all("Waiting for the database" in each.stderr for each in processes), "all to wait")
            assert stopped.stop() == 0

            server.start()
            wait_until(lambda: len(site.query("SELECT 1 FROM vidima_workflow_processheartbeat")) == 2, "heartbeats")
            port = int(waiting[-1].wait_for_output(r"port (\d+)")[1])
            wait_until(lambda: is_healthy(port), "the site")
            assert not any(re.search("hunter2|Traceback", each.stderr) for each in processes)
        finally:
            site.close()
