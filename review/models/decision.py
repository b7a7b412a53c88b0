from django.db import models

from review.models.request import Request
from workflow.models.fields import DIGEST_LENGTH
from workflow.web.signing_in import in_words


class Decision(models.Model):
    """One answer to a request. Under a quorum, approvals before the last are not final."""

    request = models.ForeignKey(Request, models.CASCADE, related_name="decisions", db_index=False)
    seq = models.IntegerField()  # of the event that holds the signed statement
    outcome = models.TextField()
    final = models.BooleanField()
    actor = models.TextField()  # an Actor's id, which outlives the account
    actor_name = models.TextField()
    authenticated = models.TextField()  # as signed: "passkey", "policy", "token", or how the person signed in
    signed_in = models.TextField(default="")  # differs from that only where a passkey signed
    comment_ref = models.CharField(max_length=DIGEST_LENGTH, null=True)
    decided_at = models.DateTimeField()

    class Meta:
        ordering = ["seq"]
        constraints = [
            models.UniqueConstraint(fields=["request", "seq"], name="vidima_one_decision_per_event"),
            models.UniqueConstraint(
                fields=["request"], condition=models.Q(final=True), name="vidima_one_final_decision_per_request"
            ),
        ]

    @property
    def signed_in_words(self) -> str:
        return in_words(self.signed_in)
