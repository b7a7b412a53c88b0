"""Tables of the audit app: evals, legal holds, the search index, the sealed log and retention.

The search index (`Path` to `DailyPath`) is derived from the threads' rows, and can be rebuilt. It has no foreign key to
a thread, because checking one would wait for the lock of a running thread.
"""

from dataclasses import dataclass
from decimal import Decimal

from django.db import models
from django.db.models import Exists, OuterRef, Q

from review.models import Decision
from review.ranking import wilson_interval
from workflow.machine.chain import INSTALLATION
from workflow.models import Event, Thread
from workflow.models.fields import DIGEST_LENGTH, JSONText, Tokens
from workflow.money import from_nanos
from workflow.runtime.registry import flows
from workflow.teams import Scope


@dataclass(frozen=True)
class PassRate:
    passed: int
    total: int  # includes the trials that did not run

    @property
    def share(self) -> float:
        return self.passed / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.passed, self.total)

    @property
    def percent(self) -> str:
        return _percent(self.share)

    @property
    def range(self) -> str:
        return " to ".join(map(_percent, self.interval))


def _percent(share: float) -> str:
    """Never rounded up to 100%, nor down to 0%."""
    rounded = round(share * 100)
    return f"{rounded if round(share, 9) in (0, 1) else min(max(rounded, 1), 99)}%"


class EvalCase(models.Model):
    flow = models.TextField()
    name = models.TextField()
    # No foreign key: a case from a file may name a thread of another installation.
    thread_id = models.UUIDField(null=True, db_index=True)
    is_correction = models.BooleanField(default=False)
    line = models.TextField()  # an `audit.evals.cases.Case`, as a file would hold it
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
    problem = models.TextField(default="")  # an error that concerns the whole run
    versions = JSONText(default=dict)
    cap_nanos = models.BigIntegerField()
    spent_nanos = models.BigIntegerField(default=0)  # on live models, graders included
    by_name = models.TextField()
    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)  # null while it runs, or if it was interrupted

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
    details = JSONText(null=True)  # an `audit.evals.checks.Details`; null once its thread is erased


class Hold(models.Model):
    """A legal hold. While this row exists, its thread is neither erased nor expired."""

    thread = models.OneToOneField(Thread, models.PROTECT, primary_key=True, related_name="hold")
    by_name = models.TextField()
    reason_ref = models.CharField(max_length=DIGEST_LENGTH)
    since = models.DateTimeField()


class Path(models.Model):
    """One path through one version of a flow."""

    id = models.CharField(primary_key=True, max_length=DIGEST_LENGTH)
    flow = models.TextField()
    version = models.IntegerField()
    edges = JSONText()  # [source, label, target, times], in the order in which each was first taken


class GroupKeys(models.Model):
    """The columns by which daily totals are grouped and filtered."""

    day = models.DateField()  # on which the thread started, in UTC
    flow = models.TextField()
    version = models.IntegerField()
    status = models.TextField()

    class Meta:
        abstract = True


class ThreadEntry(GroupKeys):
    id = models.UUIDField(primary_key=True)  # the thread's
    seq = models.IntegerField()  # of the thread's newest event when it was read
    path = models.CharField(max_length=DIGEST_LENGTH)
    created_at = models.DateTimeField()
    cost_nanos = models.BigIntegerField()
    unpriced_calls = models.IntegerField()
    unsettled = models.BooleanField()  # it has a lost call, whose real cost may still be reported

    class Meta:
        indexes = [
            models.Index(fields=["created_at", "id"], name="vidima_entry_newest"),
            models.Index(fields=["cost_nanos", "id"], name="vidima_entry_dearest"),
            models.Index(fields=["flow", "created_at"], name="vidima_entry_by_flow"),
            models.Index(fields=["status", "created_at"], name="vidima_entry_by_status"),
            models.Index(fields=["path", "created_at"], name="vidima_entry_by_path"),
            models.Index(fields=["id"], condition=models.Q(unsettled=True), name="vidima_entry_unsettled"),
        ]


class ThreadTag(models.Model):
    """A search key of a thread, as `kind:value`. A fact's tag is content."""

    pk = models.CompositePrimaryKey("thread_id", "tag")
    thread_id = models.UUIDField()
    tag = models.TextField()

    class Meta:
        indexes = [models.Index(fields=["tag", "thread_id"], name="vidima_threads_by_tag")]


class FilterChoice(models.Model):
    """A model, prompt, reviewer or fact's name that some thread has had."""

    pk = models.CompositePrimaryKey("kind", "value")
    kind = models.TextField()
    value = models.TextField()

    @staticmethod
    def visible_in(scope: Scope) -> Q:
        return (
            Q(kind="model", value__in=DailyCost.objects.values("model"))
            | Q(kind="prompt", value__in=DailyCost.objects.values("prompt"))
            | Q(kind="reviewer", value__in=Decision.objects.values("actor_name"))
            | Q(kind="fact", value__in={name for flow in flows() for name in flow.facts})
        )


class Unindexed(models.Model):
    """Marks a thread whose entry is out of date."""

    thread_id = models.UUIDField(db_index=True)


class CostLine(GroupKeys):
    """Totals for the calls that share a node, model, prompt and purpose."""

    node = models.TextField()
    model = models.TextField()  # this and `prompt` are empty for a tool
    prompt = models.TextField()
    stand_in = models.BooleanField()
    purpose = models.TextField()  # "first" attempt, "retry" or "lost"

    calls = models.BigIntegerField()
    cost_nanos = models.BigIntegerField()
    unpriced_calls = models.BigIntegerField()
    input_tokens = models.BigIntegerField()
    output_tokens = models.BigIntegerField()

    class Meta:
        abstract = True


class ThreadCost(CostLine):
    thread_id = models.UUIDField(db_index=True)


class DailyCost(CostLine):
    class Meta:
        indexes = [models.Index(fields=["day", "flow"], name="vidima_cost_by_day")]


class DailyPath(GroupKeys):
    path = models.CharField(max_length=DIGEST_LENGTH)

    threads = models.BigIntegerField()
    cost_nanos = models.BigIntegerField()
    unpriced_calls = models.BigIntegerField()

    class Meta:
        indexes = [models.Index(fields=["day", "flow"], name="vidima_path_by_day")]


class SearchEntry(models.Model):
    """The hashed terms of a thread's content, in the database's full-text index. A very large thread has several.

    On SQLite, a migration that rebuilds this table must create its triggers again.
    """

    thread_id = models.UUIDField(db_index=True)
    seq = models.IntegerField()  # of the last event that was read
    tokens = Tokens()


class SearchProgress(models.Model):
    """One row: how far the full-text index has followed the log."""

    leaves = models.BigIntegerField(default=0)
    key_check = models.TextField()  # tells which secret the terms were hashed with


class Leaf(models.Model):
    """A chain's head at the moment it was sealed, which covers every event up to there."""

    index = models.BigIntegerField(primary_key=True)  # from 0, with no gaps
    chain = models.UUIDField()
    seq = models.IntegerField()
    head = models.CharField(max_length=DIGEST_LENGTH)
    subtrees = models.BinaryField()  # hashes of the subtrees of 2, 4, 8... leaves that end with this one

    visible_in = None  # a proof needs the leaves of every team

    class Meta:
        indexes = [models.Index(fields=["chain", "seq"], name="vidima_leaf_by_chain")]


class Log(models.Model):
    """One row: the newest checkpoint. Its lock lets one sealer append at a time."""

    ID = 1

    id = models.SmallIntegerField(primary_key=True)
    note = models.TextField()  # the signed checkpoint
    sealed_at = models.DateTimeField()
    published_size = models.BigIntegerField(default=0)
    published_at = models.DateTimeField(null=True)


class Tombstone(models.Model):
    """Links an expired thread to the signed event, in the installation's chain, that authorised its deletion."""

    chain = models.UUIDField(primary_key=True)
    seq = models.IntegerField(unique=True)

    @staticmethod
    def visible_in(scope: Scope) -> Q:
        return Q(Exists(Event.objects.filter(chain=INSTALLATION, seq=OuterRef("seq"))))


class Unscrubbed(models.Model):
    """Marks a deletion whose bytes may remain in SQLite's files. It is a row so that it survives a crash."""


class Verification(models.Model):
    """One check of the whole database. A check requested on the page waits here until a sweeper runs it."""

    by_name = models.TextField()
    asked_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    fault = models.TextField(default="")  # the first problem found
    counts = JSONText(default=dict)  # of what was checked

    class Meta:
        indexes = [models.Index(fields=["id"], condition=models.Q(started_at=None), name="vidima_verification_waiting")]
