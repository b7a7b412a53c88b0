"""How long each flow's threads are kept. Periods are signed events and no row, so that SQL cannot shorten one."""

from datetime import datetime
from types import EllipsisType
from typing import NamedTuple

from audit.kinds import AuditKind
from audit.signed_events import Signer, append_signed
from audit.verifier.statements import statement_in
from workflow.engine.changing import installation_chain
from workflow.errors import Refused, Unverified
from workflow.models import Definition, Event
from workflow.rules.chain import INSTALLATION
from workflow.signing.keys import keyring

MAX_DAYS = 36_500


class Periods(NamedTuple):
    """In days from a thread's end. None is for ever."""

    content_days: int | None
    metadata_days: int | None
    set_by: str
    set_at: datetime


def set_periods(
    flow: str,
    signer: Signer,
    *,
    content_days: int | EllipsisType | None = ...,
    metadata_days: int | EllipsisType | None = ...,
) -> Periods:
    """A period that is not given stays as it is now."""
    if not Definition.objects.filter(flow=flow).exists():
        raise Refused(f"There is no flow called {flow!r}.")
    with installation_chain() as chain:
        was = periods_by_flow().get(flow) if ... in (content_days, metadata_days) else None
        if isinstance(content_days, EllipsisType):
            content_days = was.content_days if was else None
        if isinstance(metadata_days, EllipsisType):
            metadata_days = was.metadata_days if was else None
        if any(days is not None and not 0 <= days <= MAX_DAYS for days in (content_days, metadata_days)):
            raise Refused(f"A period is from 0 to {MAX_DAYS:,} days.")
        if content_days is not None and metadata_days is not None and metadata_days < content_days:
            raise Refused("Content cannot be kept for longer than metadata.")
        claims = {"flow": flow, "content_days": content_days, "metadata_days": metadata_days}
        append_signed(chain, AuditKind.RETENTION_SET, "retention", signer, **claims)
    return Periods(content_days, metadata_days, signer.by.name, chain.now)


def periods_by_flow() -> dict[str, Periods]:
    events = Event.objects.filter(chain=INSTALLATION)
    newest = {row.data["flow"]: row.record() for row in events.filter(kind=AuditKind.RETENTION_SET).order_by("seq")}
    periods = {}
    for flow, event in sorted(newest.items()):
        previous = events.filter(seq=event.seq - 1).values_list("hash", flat=True).first() or ""
        try:
            statement_in(event, previous, keyring().trusted)
        except Unverified as fault:
            raise Refused(f"The retention periods of {flow} cannot be trusted: {fault}.") from fault
        periods[flow] = Periods(event.data["content_days"], event.data["metadata_days"], event.actor_name, event.at)
    return periods


def periods_of_all_flows() -> dict[str, Periods | None]:
    periods = periods_by_flow()
    flows = Definition.objects.order_by("flow").values_list("flow", flat=True).distinct()
    return {flow: periods.get(flow) for flow in flows}
