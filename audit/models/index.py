"""What the pages across threads read. All of it is derived, and can be built again from the threads' own rows.

Nothing here has a foreign key to a thread: checking one would wait on the lock of a thread that is moving.
"""

from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText


class Path(models.Model):
    """One way through one version of a flow."""

    id = models.CharField(primary_key=True, max_length=DIGEST_LENGTH)
    flow = models.TextField()
    version = models.IntegerField()
    edges = JSONText()  # [source, label, target, times], in the order in which each was first taken


class Filed(models.Model):
    """What sums are kept apart by, and so what they can be filtered by."""

    day = models.DateField()  # on which the thread started, in UTC
    flow = models.TextField()
    version = models.IntegerField()
    status = models.TextField()

    class Meta:
        abstract = True


class ThreadEntry(Filed):
    id = models.UUIDField(primary_key=True)  # the thread's
    seq = models.IntegerField()  # of the thread's newest event when it was read
    path = models.CharField(max_length=DIGEST_LENGTH)
    created_at = models.DateTimeField()
    cost_nanos = models.BigIntegerField()
    unpriced_calls = models.IntegerField()
    unsettled = models.BooleanField()  # it has a lost call, whose real cost may yet come in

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
    """Something to find a thread by, as `kind:value`. A fact's tag is content."""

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


class Unindexed(models.Model):
    """Marks a thread whose entry is out of date."""

    thread_id = models.UUIDField(db_index=True)


class CostLine(Filed):
    """The sum of some calls that are alike."""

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


class DailyPath(Filed):
    path = models.CharField(max_length=DIGEST_LENGTH)

    threads = models.BigIntegerField()
    cost_nanos = models.BigIntegerField()
    unpriced_calls = models.BigIntegerField()

    class Meta:
        indexes = [models.Index(fields=["day", "flow"], name="vidima_path_by_day")]
