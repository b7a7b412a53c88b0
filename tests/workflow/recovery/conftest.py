from pathlib import Path

import pytest

from tests.vidima.processes.conftest import Journal

TESTS = Path(__file__).parents[2]


class Stage(Journal):
    """The payout flow and those of flows/stalls.py, with a worker and a sweeper to be started, and no web server."""

    def __init__(self, installation):
        super().__init__(installation.directory)
        self._installation = installation
        installation.use_flows(TESTS / "vidima/processes/flows/payout.py", TESTS / "workflow/recovery/flows/stalls.py")

    def start(self, *threads):
        """Each is a flow and its inputs."""
        code = f"import vidima\nfor flow, values in {threads!r}: print(vidima.start(flow, values))"
        ids = self._installation.run_python(code).split()
        return {values["name"]: Watched(self._installation, id) for (_, values), id in zip(threads, ids, strict=True)}

    def payouts(self, *names, **values):
        return self.start(*(("payout", {"name": name, **values}) for name in names))


class Watched:
    """A thread, read straight from the database."""

    def __init__(self, installation, id):
        self._query = installation.query
        self._id = id if "DATABASE_URL" in installation.environment else id.replace("-", "")

    @property
    def status(self):
        return self._column("status", "thread", "id", "id")[0]

    @property
    def events(self):
        return self._column("kind", "event", "chain", "seq")

    def attempts(self, node):
        return self._column("status", "step", f"node = '{node}' AND thread_id", "number")

    def _column(self, name, table, where, order):
        rows = self._query(f"SELECT {name} FROM vidima_workflow_{table} WHERE {where} = '{self._id}' ORDER BY {order}")
        return [value for (value,) in rows]


@pytest.fixture
def stage(installation):
    stage = Stage(installation)
    installation.migrate()
    return stage
