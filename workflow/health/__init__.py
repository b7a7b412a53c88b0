"""Whether workers, the sweeper and the broker are alive."""

from workflow.health.checks import Check, State, check_health
from workflow.health.pulses import SWEEPER, WORKER, start_pulse

__all__ = ["SWEEPER", "WORKER", "Check", "State", "check_health", "start_pulse"]
