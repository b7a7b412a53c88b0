"""The stored fits of gates that learn their risk. A worker reads a gate's newest when it opens a request."""

import hmac
import logging
import secrets
from datetime import datetime

from workflow.machine.blobs import SALT_BYTES
from workflow.machine.estimates import Estimate, Fit, Signals
from workflow.models import RiskFit
from workflow.signing.canonical import sha256
from workflow.signing.keys import hashing_secret, keyed_hash
from workflow.store import clock

logger = logging.getLogger("vidima.engine")


def newest(flow: str, gate: str) -> RiskFit | None:
    return RiskFit.objects.filter(flow=flow, gate=gate).order_by("id").last()


def estimate(flow: str, gate: str, signals: Signals) -> Estimate:
    """A fit whose keyed hash is wrong is not used, so an UPDATE cannot make a gate approve."""
    row = newest(flow, gate)
    if row and row.body:
        if sha256(row.body.encode()) == row.digest and hmac.compare_digest(row.mac.encode(), _mac(row).encode()):
            return Fit.model_validate_json(row.body).estimate(signals, row.digest)
        logger.error("The fit of %s in %s was not made by this installation, so a person decides.", gate, flow)
    return Estimate(signals=dict(signals))


def add(flow: str, gate: str, fit: Fit, *, decisions: int, since: datetime, until: datetime) -> None:
    body = fit.model_copy(update={"salt": secrets.token_hex(SALT_BYTES)}).model_dump_json()
    row = RiskFit(flow=flow, gate=gate, decisions=decisions, since=since, until=until, fitted_at=clock.now())
    row.body, row.digest = body, sha256(body.encode())
    row.mac = _mac(row)
    row.save(force_insert=True)


def _mac(row: RiskFit) -> str:
    return keyed_hash(hashing_secret(), f"vidima-fit-1:{row.flow}:{row.gate}:{row.digest}")
