"""Whether workers, the sweeper and the broker are alive."""

from workflow.health.checks import Check, State, check_health, check_restore
from workflow.health.pulses import SWEEPER, WORKER, start_pulse

__all__ = ["SWEEPER", "WORKER", "Check", "State", "check_health", "check_restore", "start_pulse"]
