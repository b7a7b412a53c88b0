"""The words by which a request is listed and found. They are content, and a label rather than evidence."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from typing import Any
from uuid import UUID

from workflow.definition.stored_json import plain
from workflow.engine import content
from workflow.errors import Unverified
from workflow.rules.manifest import Manifest
from workflow.rules.patches import unpack
from workflow.rules.remarks import one_line
from workflow.web import formats
from workflow.web.diffs import is_diff
from workflow.web.values import amount_in

SUMMARY_LENGTH = 200
SEARCHED_LENGTH = 2_000  # of the subject, and again of the inputs
_VALUES_READ, _LENGTH_READ = 200, 100_000
_DIGEST = re.compile(r"[0-9a-f]{32,}")
_CHANGED_FILE = re.compile(r"^\+\+\+ (?:b/)?(\S+)", re.MULTILINE)


def folded(text: str) -> str:
    """Without case or accents. Done here, since the two databases fold differently."""
    letters = unicodedata.normalize("NFKD", one_line(text, SEARCHED_LENGTH).casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter))


def summary_and_search_text(manifest: Manifest) -> tuple[str, str]:
    thread = UUID(manifest.thread)
    subject = []
    inputs = []
    with contextlib.suppress(Unverified):  # the request's own page says what is wrong
        value = content.read_json(thread, manifest.subject.ref) if manifest.subject.ref else None
        subject = list(islice(_leaves(manifest.subject.field, plain(value)), _VALUES_READ))
        given = [change.value for change in unpack(content.read(thread, manifest.inputs_ref))]
        inputs = list(islice(_leaves("", plain(given)), _VALUES_READ))

    amounts = [(name, amount_in(name, text)) for name, text in subject]
    money = [f"{formats.label(name[:-4])} {formats.dollars(amount)}".strip() for name, amount in amounts if amount]
    words = [text for name, text in subject if amount_in(name, text) is None and not _DIGEST.fullmatch(text)]
    rest = [_files_in(text) if is_diff(text) else text for text in words]
    texts = (" ".join(text for _, text in leaves) for leaves in (subject, inputs))
    searched = (f"{manifest.thread} {manifest.flow} {manifest.gate}", *texts)
    return one_line(" · ".join(money + rest), SUMMARY_LENGTH), " ".join(map(folded, searched))


def _files_in(diff: str) -> str:
    return "Changes " + ", ".join(_CHANGED_FILE.findall(diff))


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(key, part)
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(name, part)
    elif value not in (None, "") and not isinstance(value, bool):
        yield name, str(value)[:_LENGTH_READ]
