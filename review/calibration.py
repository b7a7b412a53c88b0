"""Each gate's predicted error rate beside the share of its requests that reviewers did not approve as they stood."""

from dataclasses import dataclass, field

from django.db.models import Avg, Count, Exists, OuterRef, Q

from review.intervals import wilson_interval
from review.models import Decision, RequestQuerySet
from workflow.rules.actors import POLICY
from workflow.rules.words import Outcome

FOUND_WRONG = (Outcome.REJECTED, Outcome.CHANGES, Outcome.EDITED)


@dataclass(frozen=True)
class Sample:
    spot_check: bool
    size: int
    wrong: int
    predicted: float

    @property
    def found(self) -> float:
        return self.wrong / self.size

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.wrong, self.size)

    @property
    def verdict(self) -> str:
        low, high = self.interval
        return "under" if self.predicted < low else "over" if self.predicted > high else "consistent"


@dataclass
class GateRecord:
    flow: str
    gate: str
    passed_by_policy: int = 0
    samples: list[Sample] = field(default_factory=list)


def gate_records(requests: RequestQuerySet) -> list[GateRecord]:
    answered = requests.filter(status__in=[Outcome.APPROVED, *FOUND_WRONG], p_error__isnull=False)
    by_policy = Exists(Decision.objects.filter(request=OuterRef("pk"), actor=POLICY.id))
    groups = (
        answered.annotate(by_policy=by_policy)
        .values_list("flow", "gate", "by_policy", "spot_check")
        .annotate(size=Count("*"), wrong=Count("status", filter=Q(status__in=FOUND_WRONG)), predicted=Avg("p_error"))
        .order_by("flow", "gate", "spot_check")
    )
    records: dict[tuple[str, str], GateRecord] = {}
    for flow, gate, alone, spot_check, size, wrong, predicted in groups:
        record = records.setdefault((flow, gate), GateRecord(flow, gate))
        if alone:
            record.passed_by_policy += size
        else:
            record.samples.append(Sample(spot_check, size, wrong, predicted))
    return list(records.values())
