from django.db import models


class Tombstone(models.Model):
    """Points from an expired thread to the signed event, in the installation's chain, that let it be deleted."""

    chain = models.UUIDField(primary_key=True)
    seq = models.IntegerField(unique=True)
