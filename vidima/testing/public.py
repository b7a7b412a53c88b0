"""Every name that `vidima.testing` offers."""

from vidima.testing.recovery import Recovery, RecoveryError, Scenario, check_recovery
from vidima.testing.script import REAL, InTurn, Unscripted
from vidima.testing.thread import Cost, Thread, run_flow
from vidima.testing.transition import Transition, run_node
from workflow.simulation.store import Edge

__all__ = [
    "REAL", "Cost", "Edge", "InTurn", "Recovery", "RecoveryError", "Scenario", "Thread", "Transition", "Unscripted",
    "check_recovery", "run_flow", "run_node",
]  # fmt: skip
