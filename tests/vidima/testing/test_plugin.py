"""The plugin, in a project of its own that has no settings."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]

USES_THE_KIT = """
import sys
from tests.vidima.testing.flows import orders
from vidima.testing import run_flow

def test_small():
    assert run_flow(orders().flow, {"parts": ["bolt"]}, script={"price_of": 1, "rate": "ok"}).status == "completed"

def test_large():
    thread = run_flow(orders().flow, {"parts": ["bolt"]}, script={"price_of": 11, "rate": "ok"}).approve()
    assert thread.status == "waiting_for_event"
    assert "django" not in sys.modules
"""
IGNORES_THE_KIT = """
import sys

def test_nothing_is_loaded():
    assert not {"workflow", "pydantic", "django"} & sys.modules.keys()
"""


def pytest_in(folder, source, *options):
    (folder / "test_it.py").write_text(source)
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PATH": os.environ["PATH"]}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "vidima.testing", *options]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=180)


def test_a_project_that_does_not_use_the_kit_loads_none_of_the_engine(tmp_path):
    result = pytest_in(tmp_path, IGNORES_THE_KIT)
    assert result.returncode == 0, result.stdout
    assert "edges" not in result.stdout


def test_the_report_lists_the_edges_that_no_test_took_and_nothing_is_written(tmp_path):
    result = pytest_in(tmp_path, USES_THE_KIT, "--vidima-edges")
    assert result.returncode == 0, result.stdout
    assert "orders v1: 10 of 14 edges taken" in result.stdout
    assert "  review --rejected--> END" in result.stdout
    assert "review --approved-->" not in result.stdout
    assert not (tmp_path / ".vidima").exists()


def test_an_edge_not_taken_can_fail_the_run_and_workers_pool_theirs(tmp_path):
    result = pytest_in(tmp_path, USES_THE_KIT, "--vidima-all-edges", "-p", "xdist", "-n", "2")
    assert (result.returncode, "2 passed" in result.stdout) == (1, True), result.stdout
    assert "orders v1: 10 of 14 edges taken" in result.stdout
