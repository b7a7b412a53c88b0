"""The releases that the demo opens on: one waits for a reviewer, and one for an admin."""

from collections.abc import Mapping

from vidima.examples.sampling import Sample, play
from vidima.examples.services import client as services
from workflow.machine.enums import Outcome
from workflow.models import Thread

from .graph import flow

CONSTANTS = [
    {"given": "max retries", "expected": "MAX_RETRIES"},
    {"given": "  time-out, in seconds ", "expected": "TIMEOUT_IN_SECONDS"},
]
SAMPLES = (
    Sample("slugify", {}),
    Sample(
        "constant-case",
        {"package": "constant_case", "version": "0.3.0", "contract": CONSTANTS},
        Outcome.APPROVED,
        "It does what the contract asks.",
    ),
)


def seed(accounts: Mapping[str, str]) -> None:
    if not Thread.objects.filter(flow=flow.name).exists():
        services.hang_up_on_next_release("constant_case")  # which leaves its outcome truly unknown to the engine
    play(flow.name, SAMPLES, accounts)
