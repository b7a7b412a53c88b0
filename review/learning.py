"""Gates that learn their risk: the decisions that they learn from, the sweeper's refit, and what erasure removes.

The signals stay in their thread's blobs. A row of `Prediction` refers to them, and says what a person then found.
"""

from collections.abc import Iterator
from decimal import Decimal
from uuid import UUID

from django.db.models import OuterRef, QuerySet, Subquery
from django.utils.encoding import force_bytes

from review.models import Prediction, ReviewRequest
from workflow.machine.chain import EventRecord
from workflow.machine.enums import Outcome
from workflow.machine.estimates import Estimate
from workflow.models import Blob, RiskFit
from workflow.signing.canonical import sha256
from workflow.store import fits
from workflow.store.transaction import installation_chain

MIN_DECISIONS = 100  # before a gate's first fit
WINDOW = 5_000  # the newest decisions, which a fit is made from
REFIT_SECONDS = 2

_IDS_PER_QUERY = 900


def prediction_for(request: ReviewRequest) -> Prediction | None:
    """A subject that a person has edited says nothing about the flow's own error rate."""
    manifest, risk = request.manifest, request.manifest.risk
    if risk is None or risk.signals_ref is None or manifest.edited_by:
        return None
    return Prediction(
        request_id=request.id,
        flow=manifest.flow,
        gate=manifest.gate,
        signals_ref=risk.signals_ref,
        p_error=float(risk.p_error) if risk.fit else None,
        harm_usd=float(risk.harm_usd),
        review_usd=float(risk.review_usd),
        weight=float(1 / Decimal(risk.spot_check_share or 1)) if manifest.spot_check else 1,
    )


def found_wrong(decided: EventRecord) -> bool:
    """Also where a person approved, but edited or rejected some of the lines."""
    return decided.data["outcome"] != Outcome.APPROVED or "items" in decided.data


def record_finding(request: ReviewRequest, decided: EventRecord) -> None:
    """Call in the transaction of a person's final decision."""
    if (risk := request.manifest.risk) and risk.signals_ref:
        finding = {"wrong": found_wrong(decided), "decided_at": decided.at, "is_new": True}
        Prediction.objects.filter(request=request).update(**finding)


def refit() -> None:
    """Fit each gate that has new decisions."""
    for flow, gate in list(Prediction.objects.filter(is_new=True).values_list("flow", "gate").distinct()):
        _refit(flow, gate)


def _refit(flow: str, gate: str) -> None:
    from review import regression  # scikit-learn is slow to load. A gate's first decision loads it, ahead of any fit.

    predictions, before = Prediction.objects.filter(flow=flow, gate=gate), fits.newest(flow, gate)
    # Read before the examples, so that a decision which commits in between is still new for the next run.
    new = list(predictions.filter(is_new=True).values_list("pk", flat=True))
    known = list(_with_signals(examples_of(flow, gate)[:WINDOW]))
    fit = None
    if len(known) >= MIN_DECISIONS:
        fit = regression.fit([regression.Example(found.signals, bool(row.wrong), row.weight) for row, found in known])

    # An erasure holds this lock too. So it either sees this fit, or is seen here, and then the next run fits again.
    with installation_chain():
        if fit:
            since, until = known[-1][0].decided_at, known[0][0].decided_at
            assert since and until
            kept = set(examples_of(flow, gate).filter(decided_at__gte=since).values_list("pk", flat=True))
            if fits.newest(flow, gate) != before or any(row.pk not in kept for row, _ in known):
                return
            fits.add(flow, gate, fit, decisions=len(known), since=since, until=until)
        for start in range(0, len(new), _IDS_PER_QUERY):
            Prediction.objects.filter(pk__in=new[start : start + _IDS_PER_QUERY]).update(is_new=False)


def examples_of(flow: str, gate: str) -> QuerySet[Prediction]:
    """Those that a person decided and that are not erased, newest first."""
    decided = Prediction.objects.filter(flow=flow, gate=gate, decided_at__isnull=False, signals_ref__isnull=False)
    return decided.order_by("-decided_at")


def _with_signals(predictions: QuerySet[Prediction]) -> Iterator[tuple[Prediction, Estimate]]:
    """In one query. A blob that is missing or altered is left out, and `verify` reports it."""
    blob = Blob.objects.filter(chain=OuterRef("request__thread_id"), digest=OuterRef("signals_ref"))
    for row in predictions.annotate(salt=Subquery(blob.values("salt")), body=Subquery(blob.values("body"))):
        if row.body and sha256(force_bytes(row.salt) + force_bytes(row.body)) == row.signals_ref:
            yield row, Estimate.model_validate_json(force_bytes(row.body))


def forget(thread_id: UUID) -> None:
    """Erase every fit that learned from the thread. Call in the erasure's transaction, once it has been signed."""
    predictions = Prediction.objects.filter(request__thread_id=thread_id)
    for each in predictions.filter(decided_at__isnull=False):
        made_from_it = RiskFit.objects.filter(
            flow=each.flow, gate=each.gate, since__lte=each.decided_at, until__gte=each.decided_at
        )
        if made_from_it.exclude(body=None).update(body=None):
            predictions.filter(pk=each.pk).update(is_new=True)
    predictions.update(signals_ref=None)
