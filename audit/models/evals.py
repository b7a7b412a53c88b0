from decimal import Decimal

from django.db import models

from audit.evals.rates import PassRate
from workflow.models.fields import JSONText
from workflow.money import from_nanos


class EvalCase(models.Model):
    flow = models.TextField()
    name = models.TextField()
    # No foreign key: a case from a file may name a thread of another installation.
    thread_id = models.UUIDField(null=True, db_index=True)
    is_correction = models.BooleanField(default=False)
    line = models.TextField()  # an `audit.evals.case.Case`, as a file would hold it
    by_name = models.TextField()
    added_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["flow", "name"], name="vidima_one_case_per_name")]


class EvalRun(models.Model):
    flow = models.TextField()
    label = models.TextField()
    live = models.BooleanField()
    repeats = models.IntegerField()
    trials = models.IntegerField()  # as planned
    passed = models.IntegerField(default=0)
    failed = models.IntegerField(default=0)
    errors = models.IntegerField(default=0)
    problem = models.TextField(default="")  # with the run as a whole
    versions = JSONText(default=dict)
    cap_nanos = models.BigIntegerField()
    spent_nanos = models.BigIntegerField(default=0)  # on live models, graders included
    by_name = models.TextField()
    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)  # null while it runs, and for good if it was stopped

    @property
    def done(self) -> int:
        return self.passed + self.failed + self.errors

    @property
    def rate(self) -> PassRate:
        return PassRate(self.passed, self.trials)

    @property
    def spent_usd(self) -> Decimal:
        return from_nanos(self.spent_nanos)

    @property
    def cap_usd(self) -> Decimal:
        return from_nanos(self.cap_nanos)


class EvalResult(models.Model):
    run = models.ForeignKey(EvalRun, models.CASCADE, related_name="results")
    name = models.TextField()  # of the case
    thread_id = models.UUIDField(null=True, db_index=True)
    repeat = models.IntegerField()
    verdict = models.TextField()
    status = models.TextField()
    stopped_at = models.TextField()  # a gate whose recorded decision was for another draft
    path = JSONText()
    cost_nanos = models.BigIntegerField(null=True)  # null where it is unknown, or the case did not run
    details = JSONText(null=True)  # an `audit.evals.judging.Details`; null once its thread is erased
