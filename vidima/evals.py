"""Checks of your own, for `vidima eval --checks`."""

from audit.evals.checks import Check, Grader, check
from audit.evals.trials import Trial

__all__ = ["Check", "Grader", "Trial", "check"]
