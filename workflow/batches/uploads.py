"""A file from the upload page: kept while it is previewed, and no longer."""

from datetime import timedelta
from typing import IO, Any
from uuid import uuid4

from django.db import transaction

from workflow.batches.checking import CheckedFile
from workflow.batches.feeding import hand_over
from workflow.batches.readers.files import read_within_limit
from workflow.batches.repeats import ChoiceNeeded
from workflow.batches.starting import record_batch, starts_of
from workflow.definition.flow import Flow
from workflow.engine import clock
from workflow.models.batch import Batch, RepeatChoice, Upload
from workflow.rules.actors import Actor
from workflow.rules.remarks import one_line

KEPT_FOR = timedelta(hours=1)


def keep_upload(flow: Flow[Any], file: IO[bytes], *, name: str, by: Actor) -> Upload:
    body = read_within_limit(file)
    name = one_line(name, 200)
    return Upload.objects.create(id=uuid4(), flow=flow.name, name=name, body=body, by=by.id, created_at=clock.now())


def start_upload(
    upload: Upload, flow: Flow[Any], checked: CheckedFile, *, by: Actor, key: str | None, choice: RepeatChoice | None
) -> Batch | None:
    """None if the upload has gone, as it has for the second click of two."""
    try:
        starts = starts_of(flow, checked, key, choice)
    except ChoiceNeeded:
        if Upload.objects.filter(id=upload.id).exists():
            raise
        return None  # the earlier batch is that of the first click
    with transaction.atomic():
        if not Upload.objects.filter(id=upload.id).delete()[0]:
            return None
        batch = record_batch(flow, checked, starts, name=upload.name, by=by, id=upload.id)
        hand_over(batch, starts)
    return batch
