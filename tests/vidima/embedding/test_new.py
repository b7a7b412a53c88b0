import subprocess
import sys

import pytest
from click.testing import CliRunner

from tests.installation import Installation
from vidima.cli import main


def new(folder, name):
    return CliRunner().invoke(main, ["new", name, "--in", str(folder)])


def test_the_starter_passes_its_own_tests_which_take_every_edge(tmp_path):
    assert new(tmp_path, "Card-Refunds").stdout.split() == [
        f"{tmp_path}/{each}card_refunds.py" for each in ("", "test_")
    ]
    environment = {**Installation(tmp_path).environment, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "vidima.testing", "--vidima-all-edges"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (result.returncode, "4 passed" in result.stdout) == (0, True), result.stdout + result.stderr


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "test_mine.py").write_text("mine")
    assert "already there" in new(tmp_path, "mine").stderr
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("test_mine.py", "mine")]


@pytest.mark.parametrize("name", ["review", "json", "class", "2fast", "a/b", 'a"b'])
def test_a_name_that_would_not_import_is_refused(tmp_path, name):
    assert new(tmp_path, name).exit_code == 2
    assert list(tmp_path.iterdir()) == []
