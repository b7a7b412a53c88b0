from audit.models import index
from audit.models.evals import EvalCase, EvalResult, EvalRun
from audit.models.hold import Hold
from audit.models.log import Leaf, Log
from audit.models.tombstone import Tombstone
from audit.models.unscrubbed import Unscrubbed
from audit.models.verification import Verification

__all__ = [
    "EvalCase",
    "EvalResult",
    "EvalRun",
    "Hold",
    "Leaf",
    "Log",
    "Tombstone",
    "Unscrubbed",
    "Verification",
    "index",
]
