from django.db import models

from workflow.definition.graph import EFFECTS
from workflow.models.fields import DIGEST_LENGTH
from workflow.models.spend import Spend
from workflow.models.thread import Thread
from workflow.rules.places import visit_key


class Step(Spend):
    """One attempt at a visit. It holds no content: that is in the blobs that it refers to."""

    pk = models.CompositePrimaryKey("thread", "number")
    thread = models.ForeignKey(Thread, models.CASCADE, related_name="steps", db_index=False)
    number = models.IntegerField()
    node = models.TextField()
    kind = models.TextField()  # the node's class
    place = models.TextField()  # identifies the visit, and the state that it was given
    visit = models.IntegerField()
    item = models.IntegerField(null=True)  # index in the innermost map
    attempt = models.IntegerField()

    status = models.TextField()
    reason = models.TextField()  # why it has that status
    trigger = models.TextField()  # why a further attempt was made; empty for the first
    policy = models.TextField()  # the retry policy that it ran under
    source_digest = models.TextField()
    worker = models.TextField()
    taken_away = models.BooleanField(default=False)  # ended without word from its worker, which may still be at it
    settled_as = models.TextField(default="")  # an Answer, once an unknown outcome is settled

    output_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)  # null for an empty patch
    error_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    # Of its last model call and its last tool call.
    prompt_version = models.TextField(null=True)
    model = models.TextField(null=True)
    tool_name = models.TextField(null=True)
    tool_version = models.TextField(null=True)

    started_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["thread", "place"],
                condition=models.Q(status__in=["running", "waiting", "completed"]),
                name="vidima_one_live_attempt_per_visit",
            )
        ]

    @property
    def idempotency_key(self) -> str | None:
        return visit_key(self.thread_id, self.place) if self.kind in EFFECTS else None
