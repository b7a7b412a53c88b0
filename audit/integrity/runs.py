"""Verifications whose result is kept for the page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from audit.explorer.index.checking import check_index
from audit.integrity.database import verify_database
from audit.log.publishing import checkpoint_folder
from audit.models import Verification
from workflow.engine import clock
from workflow.errors import Refused, Unverified
from workflow.rules.actors import Actor
from workflow.rules.remarks import one_line
from workflow.signing.keys import Trusted

COUNTED = {
    "threads": "Threads",
    "events": "Events",
    "unsealed": "Events not sealed yet",
    "signatures": "Signatures",
    "blobs": "Blobs",
    "erased": "Erased threads",
    "expired": "Expired threads",
    "leaves": "Leaves of the log",
    "checkpoints": "Checkpoints kept elsewhere",
}


def counted(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return [(label, counts.get(name, 0)) for name, label in COUNTED.items()]


def verify_now(by: Actor, *, kept: Sequence[Path] = (), keys: Trusted | None = None) -> Verification:
    """The result is not saved yet."""
    now = clock.now()
    return _run(Verification(by_name=str(by), asked_at=now, started_at=now), kept, keys)


def ask_for_verification(by: Actor) -> None:
    if not Verification.objects.filter(started_at=None).exists():
        Verification.objects.create(by_name=str(by), asked_at=clock.now())


def verify_if_asked() -> None:
    waiting = Verification.objects.filter(started_at=None)
    asked = waiting.first()
    # Of several sweepers, the one whose update takes effect does the work.
    if asked and waiting.filter(id=asked.id).update(started_at=clock.now()):
        asked.refresh_from_db()
        try:
            _run(asked, (), None)
        except Refused as refusal:
            asked.fault = f"it could not be run: {refusal}"
            asked.finished_at = clock.now()
        asked.save()


def _run(verification: Verification, kept: Sequence[Path], keys: Trusted | None) -> Verification:
    if not kept and (folder := checkpoint_folder()) and folder.is_dir():
        kept = [folder]
    try:
        verification.counts = dict(verify_database(kept=kept, keys=keys))
        check_index()
    except Unverified as fault:
        verification.fault = one_line(str(fault), 1_000)
    verification.finished_at = clock.now()
    return verification
