"""Verifying everything, a few hundred threads to a snapshot, while the installation goes on working."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from uuid import UUID

from django.db.models import Exists, OuterRef

from audit.integrity.chains import ChainChecks
from audit.integrity.log import check_log
from audit.snapshot import snapshot
from review.models import Alarm, Decision, Doubt, Request
from workflow.errors import Unverified
from workflow.models import Event, Installation, Thread
from workflow.rules.chain import INSTALLATION
from workflow.signing.keys import Trusted

THREADS_PER_SNAPSHOT = 200


def verify_database(*, kept: Iterable[Path] = (), keys: Trusted | None = None) -> Counter[str]:
    """Counts of what was checked. Raises `Unverified`, naming the first thing wrong."""
    counts: Counter[str] = Counter()
    check_log(kept, counts, keys)
    bounds: dict[str, UUID] = {}
    while True:
        later = Thread.objects.filter(**{f"id__{way}": to for way, to in bounds.items()}).order_by("id")
        end = list(later.values_list("id", flat=True)[THREADS_PER_SNAPSHOT - 1 : THREADS_PER_SNAPSHOT])
        with snapshot():
            ChainChecks(counts, keys).check(**bounds, **({"lte": end[0]} if end else {}))
        if not end:
            break
        bounds = {"gt": end[0]}
    _check_strays()
    return counts


def verify_thread(thread_id: UUID) -> None:
    """One thread against its leaves, taking the log itself on trust."""
    with snapshot():
        ChainChecks(Counter()).check(exact=thread_id)


def _check_strays() -> None:
    """Rows that no walk from a chain would come to."""
    if stray := Decision.objects.exclude(Exists(Request.objects.filter(id=OuterRef("request_id")))).first():
        raise Unverified(f"decision {stray.pk} belongs to no request")
    if alarm := Alarm.objects.exclude(Exists(Doubt.objects.filter(id=OuterRef("doubt_id")))).first():
        raise Unverified(f"alarm {alarm.pk} belongs to no reconciliation")
    if Installation.objects.filter(seq__gt=0).exclude(Exists(Event.objects.filter(chain=INSTALLATION))).exists():
        raise Unverified("the installation's chain: its events are missing")
