"""A chain is a thread's history, under the thread's id, or the installation's, under the nil UUID."""

from dataclasses import fields

from django.db import models

from workflow.models.fields import DIGEST_LENGTH, JSONText
from workflow.rules.records import EventRecord


class Event(models.Model):
    """One link of a hash chain. It holds metadata and digests, never content."""

    pk = models.CompositePrimaryKey("chain", "seq")
    chain = models.UUIDField()
    seq = models.IntegerField()  # from 1, with no gaps
    kind = models.TextField()
    at = models.DateTimeField()
    actor = models.TextField()
    actor_name = models.TextField()
    data = JSONText()
    hash = models.CharField(max_length=DIGEST_LENGTH)

    def record(self) -> EventRecord:
        return EventRecord(**{field.name: getattr(self, field.name) for field in fields(EventRecord)})


class Blob(models.Model):
    """Immutable content, named by the SHA-256 of its salt and body. Read it with `workflow.engine.content`."""

    pk = models.CompositePrimaryKey("chain", "digest")
    chain = models.UUIDField()
    digest = models.CharField(max_length=DIGEST_LENGTH)
    salt = models.BinaryField()
    body = models.BinaryField()


class Unsealed(models.Model):
    """Marks the newest event of a commit for the sealer, which a cursor over ids could miss."""

    pk = models.CompositePrimaryKey("chain", "seq")
    chain = models.UUIDField()
    seq = models.IntegerField()


class Installation(models.Model):
    """One row: the head of the chain of acts that belong to no thread."""

    id = models.UUIDField(primary_key=True)
    seq = models.IntegerField(default=0)
    head = models.CharField(max_length=DIGEST_LENGTH, default="")
    # Ids, with spaces between. They stop an honest process from signing; what is trusted is in the key files alone.
    retired_keys = models.TextField(default="", db_default="")
