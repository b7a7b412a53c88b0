from django.db import models

from workflow.models.fields import DIGEST_LENGTH


class Restore(models.Model):
    """A time when this database was found to be an earlier copy. Every effect is held until it is acknowledged."""

    found_at = models.DateTimeField()
    acknowledged = models.BooleanField(default=False)


class LostEffect(models.Model):
    """An effect that a mark says was started, and that this database has no record of."""

    hash = models.CharField(max_length=DIGEST_LENGTH, primary_key=True)  # of the lost `step.started` event
    restore = models.ForeignKey(Restore, models.CASCADE, related_name="lost_effects")
    thread_id = models.UUIDField()  # the thread may be lost too
    flow = models.TextField()
    node = models.TextField()
    key = models.TextField()  # its `ctx.key`
    started_at = models.DateTimeField()
    # Both are for a lost thread: a keyed hash of its start key or its inputs, and the later thread with the same.
    origin = models.CharField(max_length=DIGEST_LENGTH, null=True, db_index=True)
    repeated_by = models.UUIDField(null=True)


class DatabaseOids(models.Model):
    """One row: PostgreSQL's ids for this database and this table. Loading a dump gives them new ones."""

    id = models.IntegerField(primary_key=True, default=1)
    value = models.TextField()
