"""Every cell of the matrix, side by side in one installation, with SIGKILL on Celery's worker processes."""

from pathlib import Path

from tests.workflow.recovery.matrix import COMPLETED, MATRIX, Expected

START_ALL = """
import vidima
from tests.workflow.recovery.matrix import MATRIX
for kind, moment in MATRIX:
    vidima.start(f"{kind}.{moment}", {"name": f"{kind}.{moment}"})
"""
STATES = """
from workflow.store.queries import state_of
from workflow.models import Thread
for thread in Thread.objects.filter(status="completed"):
    print(*state_of(thread)["log"])
"""


def test_each_cell_ends_as_the_matrix_says(installation):
    installation.use_flows(Path(__file__).parent / "flows" / "cells.py")
    installation.migrate()
    installation.spawn("worker", "--pool", "prefork", "--workers", 6)
    installation.spawn("sweeper")
    installation.run_python(START_ALL)
    installation.wait_until_settled()

    steps = installation.query(
        "SELECT flow, step.status FROM vidima_workflow_step step JOIN vidima_workflow_thread ON id = thread_id"
        " WHERE node = 'act' ORDER BY number"
    )
    seen = {}
    for name, status in installation.query("SELECT flow, status FROM vidima_workflow_thread"):
        calls = installation.directory / f"{name}.calls"
        keys = calls.read_text().split() if calls.exists() else []
        assert len(set(keys)) <= 1, name
        seen[tuple(name.split("."))] = Expected(status, tuple(each for flow, each in steps if flow == name), len(keys))
    assert seen == MATRIX

    assert len({path.read_text() for path in installation.directory.glob("*.killed")}) == len(MATRIX)
    completed = sum(expected.status == COMPLETED for expected in MATRIX.values())
    assert installation.run_python(STATES).splitlines() == ["acted left right"] * completed
    installation.run("verify")
    requests = installation.query("SELECT flow FROM vidima_review_reviewrequest WHERE status = 'open'")
    assert sorted(flow for (flow,) in requests) == sorted(f"gate.{moment}" for kind, moment in MATRIX if kind == "gate")
