from django.db import models

from workflow.models.fields import DIGEST_LENGTH
from workflow.signing.keys import keyed_hash


class KeyCheck(models.Model):
    """One row: the check value of the secret that the stored start and send keys were hashed with."""

    id = models.IntegerField(primary_key=True, default=1)
    value = models.CharField(max_length=DIGEST_LENGTH)


def check_value(secret: bytes) -> str:
    return keyed_hash(secret, "check")
