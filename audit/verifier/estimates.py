"""Verifies learned risk: that the signed figures allow an approval by policy, and that an estimate adds up."""

from collections.abc import Callable
from decimal import Decimal

from workflow.errors import Unverified
from workflow.machine.estimates import Estimate
from workflow.machine.manifest import Manifest, RiskFigures
from workflow.signing.envelopes import Statement


def check_learned_approval(manifest: Manifest, statement: Statement) -> None:
    """For an approval by policy at a gate that learns its risk."""
    risk = manifest.risk
    if risk is None or risk.fit is None or risk.signals_ref is None:
        raise Unverified(f"{manifest.gate} needs a person's approval, since no fit gave its estimate")
    if statement.get("risk") != risk.model_dump():
        raise Unverified("its statement was signed for another estimate or fit")
    is_low = Decimal(risk.review_usd) >= Decimal(risk.p_error) * Decimal(risk.harm_usd)
    if not is_low or manifest.spot_check or manifest.against_policy:
        raise Unverified(f"{manifest.gate} needs a person's approval, by its own manifest")


def checked_estimate(risk: RiskFigures, read: Callable[[str], bytes]) -> Estimate:
    assert risk.signals_ref
    estimate = Estimate.model_validate_json(read(risk.signals_ref))
    if estimate.fit != risk.fit or (estimate.fit and estimate.p_error != risk.p_error):
        raise Unverified("its estimate does not follow from its signals")
    return estimate
