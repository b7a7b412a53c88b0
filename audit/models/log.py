from django.db import models

from workflow.models.fields import DIGEST_LENGTH


class Leaf(models.Model):
    """A chain's head at the moment it was sealed, which covers every event up to there."""

    index = models.BigIntegerField(primary_key=True)  # from 0, with no gaps
    chain = models.UUIDField()
    seq = models.IntegerField()
    head = models.CharField(max_length=DIGEST_LENGTH)
    subtrees = models.BinaryField()  # hashes of the subtrees of 2, 4, 8... leaves that end with this one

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
