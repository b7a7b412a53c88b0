"""A small soak, with each case and each fault once."""

import subprocess
import sys

import pytest

from benchmarks.soak.plan import CASES, FAULTS
from tests.installation import CHECKOUT, ENVIRONMENT


@pytest.mark.postgres
@pytest.mark.redis
def test_a_small_soak_passes_with_the_digest_of_its_seed():
    threads = sum(map(len, CASES.values()))
    command = [sys.executable, "-m", "benchmarks.soak", f"--threads={threads}", f"--faults={len(FAULTS)}"]
    soak = subprocess.run(command, cwd=CHECKOUT, env=ENVIRONMENT, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert "724dd42fece6a9e2  digest" in soak.stdout
