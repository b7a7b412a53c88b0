from django.db import models

from workflow.models.definition import Definition
from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.models.spend import Spend
from workflow.rules.words import ENDED


class Thread(Spend):
    """One run of a flow, in summary. Every change to a thread or its records locks this row first.

    `reason`, `ending_reason` and `facts` are content; the rest is metadata.
    """

    id = models.UUIDField(primary_key=True)
    definition = models.ForeignKey(Definition, models.PROTECT, related_name="threads", db_index=False)
    flow = models.TextField()
    version = models.IntegerField()
    key_digest = models.CharField(max_length=DIGEST_LENGTH, null=True)  # a keyed hash of its start key
    # Release 0.1 let several threads of a flow have one key. This tells those apart, and is 0 for any other.
    key_rank = models.IntegerField(default=0)
    input_digests = JSONText(null=True)  # tell whether a start with the same key has the same inputs
    bulk = models.BooleanField(default=False)
    started_by = models.TextField()  # an Actor's id
    started_by_name = models.TextField()
    input_ref = models.CharField(max_length=DIGEST_LENGTH)  # the patch that holds inputs and defaults

    status = models.TextField()
    cause = models.TextField()
    reason = models.TextField()
    outcome = models.TextField(null=True)  # how its last gate ended
    # The status that the thread will take once its running steps and unknown effects are settled.
    ending = models.TextField(default="")
    ending_cause = models.TextField(default="")
    ending_reason = models.TextField(default="")
    current_nodes = JSONText(default=list)
    facts = JSONText(default=dict)

    budget_nanos = models.BigIntegerField(null=True)
    budget_tokens = models.BigIntegerField(null=True)
    budget_tool_calls = models.IntegerField(null=True)
    restored = models.BooleanField(default=False)  # from a backup, so any effect may already have happened

    step_count = models.IntegerField(default=0)
    call_count = models.IntegerField(default=0)
    seq = models.IntegerField(default=0)  # of the newest event
    head = models.CharField(max_length=DIGEST_LENGTH)  # that event's hash
    revision = models.IntegerField(default=0)  # tells a worker whether what it remembers is still true

    created_at = models.DateTimeField()
    status_since = models.DateTimeField()
    updated_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)
    erased_at = models.DateTimeField(null=True)

    class Meta:
        # No index holds a column that changes with each step, so PostgreSQL can update the row in place.
        indexes = [
            models.Index(fields=["created_at", "id"], name="vidima_thread_newest"),
            models.Index(fields=["status", "created_at"], name="vidima_thread_by_status"),
            models.Index(fields=["flow", "created_at"], name="vidima_thread_by_flow"),
            models.Index(fields=["definition", "status"], name="vidima_thread_by_definition"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["flow", "key_digest", "key_rank"],
                condition=models.Q(key_digest__isnull=False),
                name="vidima_one_thread_per_key",
            )
        ]

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED
