import sys

import pytest
from click.testing import CliRunner

from vidima.cli import main


@pytest.fixture
def vidima(transactional_db, monkeypatch):
    """Runs a command in this process, on the test database."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *args, input=None: CliRunner().invoke(main, list(map(str, args)), input, catch_exceptions=False)
