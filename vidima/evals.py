"""Checks of your own, for `vidima eval --checks`."""

from audit.evals.checks import Check, check
from audit.evals.grading import Grader
from audit.evals.trial import Trial

__all__ = ["Check", "Grader", "Trial", "check"]
