"""What each thread in a list is about, from the first bytes of its input. A label, never evidence."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any
from uuid import UUID

from django.db.models import BinaryField, prefetch_related_objects
from django.db.models.functions import Substr
from django.utils.encoding import force_bytes
from pydantic_core import from_json

from workflow.definition.stored_json import TAG
from workflow.models import Blob, Thread
from workflow.rules.remarks import one_line

_BYTES_READ = 2048
_LENGTH = 160


def gists(threads: Sequence[Thread]) -> dict[UUID, str]:
    prefetch_related_objects(threads, "definition")
    inputs = {thread.id: thread.definition.graph.inputs for thread in threads}
    blobs = Blob.objects.filter(chain__in=inputs, digest__in=[thread.input_ref for thread in threads])
    starts = blobs.values_list("chain", Substr("body", 1, _BYTES_READ, output_field=BinaryField()))
    return {chain: _gist(force_bytes(start), inputs[chain]) for chain, start in starts}


def _gist(start: bytes, inputs: Collection[str]) -> str:
    try:
        changes = from_json(start.decode(errors="ignore"), allow_partial="trailing-strings")["changes"]
        given = [change[2] for change in changes if len(change) == 3 and change[1] in inputs]
    except (KeyError, TypeError, ValueError):  # the thread's own page says what is wrong with its content
        return ""
    words = list(_words(given))
    # A number or a date says little without its field's name, so these serve only where there is nothing else.
    texts = [word for word in words if any(map(str.isalpha, word))]
    return one_line(" · ".join(texts or words), _LENGTH)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and TAG in value:
        yield from _words(value.get("value"))
    elif isinstance(value, dict) and "base64" in value:  # an attachment
        yield str(value.get("media_type", ""))
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _words(part)
    elif value not in (None, "") and not isinstance(value, bool):
        yield str(value)
