"""Verifies a thread's learned estimates against the fits that they cite, and the rows that later fits are made from."""

from functools import partial

from audit.verifier.estimates import checked_estimate
from audit.verifier.history import Opening, ThreadHistory, within
from review.learning import found_wrong, prediction_for
from review.models import ReviewRequest
from workflow.errors import Unverified
from workflow.machine.enums import POLICY, Outcome
from workflow.machine.estimates import Fit
from workflow.models import RiskFit
from workflow.signing.canonical import sha256
from workflow.store import blobs

_COLUMNS = ("flow", "gate", "signals_ref", "p_error", "harm_usd", "review_usd", "weight", "wrong", "decided_at")


def check_fits(history: ThreadHistory) -> None:
    for seq, opening in history.gates.openings.items():
        if (risk := opening.manifest.risk) and risk.signals_ref:
            with within(f"event {seq} ({opening.event.kind})"):
                _check_fit(history, opening)
                _check_prediction(history, opening)


def _check_fit(history: ThreadHistory, opening: Opening) -> None:
    manifest, risk = opening.manifest, opening.manifest.risk
    if not (risk and risk.fit):
        return
    row = RiskFit.objects.filter(digest=risk.fit, flow=manifest.flow, gate=manifest.gate).first()
    if row is None or (row.body is not None and sha256(row.body.encode()) != risk.fit):
        raise Unverified(f"the fit {risk.fit[:12]} that it cites is missing or was changed")
    if row.body is not None and risk.signals_ref not in history.erased:
        estimate = checked_estimate(risk, partial(blobs.read, history.chain))
        if Fit.model_validate_json(row.body).estimate(estimate.signals, risk.fit) != estimate:
            raise Unverified("its estimate is not what its fit gives")


def _check_prediction(history: ThreadHistory, opening: Opening) -> None:
    request = ReviewRequest.objects.select_related("prediction").get(thread_id=history.chain, seq=opening.event.seq)
    row, expected = getattr(request, "prediction", None), prediction_for(request)
    if expected and expected.signals_ref in history.erased:
        expected.signals_ref = None
    decided = opening.closing if opening.outcome not in (None, Outcome.EXPIRED) else None
    if expected and decided and decided.actor != POLICY.id:
        expected.wrong, expected.decided_at = found_wrong(decided), decided.at
    for name in _COLUMNS:
        if getattr(row, name, None) != getattr(expected, name, None):
            raise Unverified(f"the `{name}` of its prediction's row is not what the events say")
