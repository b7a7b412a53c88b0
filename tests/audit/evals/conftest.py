import json

import pytest

from tests.audit.evals.desk import Desk
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.vidima.examples.conftest import service  # noqa: F401
from workflow.runtime.registry import add_flow


@pytest.fixture
def desk(transactional_db, configure):
    configure(backoff_seconds=0.001, max_backoff_seconds=0.001)
    add_flow((made := Desk()).flow)
    return made


@pytest.fixture
def evaluate(vidima, desk):  # noqa: F811
    """Runs `vidima eval desk`. Gives its exit code, and the checks that each result did not pass."""

    def run(*options):
        result = vidima("eval", "desk", "--json", *options)
        report = json.loads(result.stdout)
        faults = [
            {each["check"]: each["message"] for each in found["findings"] if each["verdict"] != "passed"}
            for found in report["results"]
        ]
        return result.exit_code, faults, report

    return run
