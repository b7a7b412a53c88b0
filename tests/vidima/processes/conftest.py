from collections import Counter
from pathlib import Path

import pytest

from tests.servers import wait_until


class Journal:
    """The other end of flows/payout.py."""

    def __init__(self, directory):
        self._directory = directory
        (directory / "journal.txt").touch()

    def runs(self, name):
        lines = [line.split() for line in (self._directory / "journal.txt").read_text().splitlines()]
        return Counter(node for thread, node in lines if thread == name)

    def hold(self, name, node):
        (self._directory / f"hold-{name}-{node}").touch()

    def release(self):
        for path in self._directory.glob("hold-*"):
            path.unlink()

    def wait_for(self, name, node):
        wait_until(lambda: self.runs(name)[node], f"{name} to reach {node}")


@pytest.fixture
def journal(installation):
    installation.use_flows(Path(__file__).parent / "flows" / "payout.py")
    return Journal(installation.directory)
