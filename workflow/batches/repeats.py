"""Recognise rows and files that an earlier batch has started, with or without an idempotency key.

A row is identified by a keyed hash of its flow, its values and the number of equal rows above it in its file.
"""

import dataclasses
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import Q, QuerySet
from pydantic import BaseModel
from pydantic_core import to_json

from workflow.batches.readers.table import listed_lines
from workflow.batches.rows import CheckedFile, Inputs, forget_rows
from workflow.definition.stored_json import Json, plain
from workflow.errors import Refused
from workflow.machine.patches import unpack
from workflow.models.operations import Batch, BatchRow, RepeatChoice, RowState, save_rows
from workflow.runtime.flow import Flow
from workflow.runtime.idempotency import Key, text_digest, value_digest
from workflow.signing.canonical import sha256
from workflow.signing.keys import keyed_hash
from workflow.store import blobs
from workflow.store.keys import checked_secret
from workflow.store.queries import code_for
from workflow.text import count_of

_DIGESTS_PER_QUERY = 900
BATCHES_LISTED = 10

Defaults = dict[str, str | None]  # for each of a flow's inputs, a digest of its default, or None

_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple)
_NUMERAL = re.compile(r"(-?)([0-9]+)(?:[.,]([0-9]+))?")


class BatchKeys(NamedTuple):
    """Keyed hashes, in each format that a database may hold. The first is the one to store. Empty without a key."""

    file: list[str]
    rows: dict[int, list[str]]  # by line


def batch_keys(fingerprint: str, checked: CheckedFile, key: str | None) -> BatchKeys:
    lines = [row.line for row in checked.rows]
    found = BatchKeys([], {line: [] for line in lines})
    if key is None:
        return found
    secret = checked_secret()
    for format, digest_of in ((2, partial(value_digest, with_classes=False)), (1, _first_format_digest)):
        keys = list(_row_keys(checked.rows, f"row/{format}/{text_digest(key)}", digest_of))
        found.file.append(keyed_hash(secret, sha256(to_json([fingerprint, lines, sorted(checked.bad_lines), keys]))))
        for line, row_key in zip(lines, keys, strict=True):
            found.rows[line].append(Key(row_key, secret).digest)
    return found


def key_digest(key: str | None) -> str | None:
    return None if key is None else keyed_hash(checked_secret(), f"batch/{text_digest(key)}")


def _row_keys(rows: Sequence[Inputs], prefix: str, digest_of: Callable[[dict[str, Any]], str]) -> Iterator[str]:
    """A row is identified by its values and not its line, so sorting or extending a file repeats no row."""
    seen: Counter[str] = Counter()
    for row in rows:
        digest = digest_of(row.values)
        seen[digest] += 1
        yield f"{prefix}/{digest}/{seen[digest]}"


def _first_format_digest(values: dict[str, Any]) -> str:
    """As release 0.1 stored it. It depends on the defaults of nested members, and on the order within a dict."""
    return sha256(to_json([(name, _normalized(values[name])) for name in sorted(values)], bytes_mode="hex"))


def _normalized(value: object) -> object:
    """A spreadsheet saves 18.40 as 18.4, and a set has no order."""
    if isinstance(value, set | frozenset):
        return sorted(to_json(member).decode() for member in value)
    return value.as_integer_ratio() if isinstance(value, Decimal) else value


class Earlier(NamedTuple):
    """A row of another batch that has a thread, or that the sweeper is about to start."""

    batch_id: UUID
    line: int
    thread_id: UUID | None
    has_key: bool
    digest: str
    batch_key: str | None
    thread_key: str | None


@dataclasses.dataclass(frozen=True)
class Repeats:
    digests: dict[int, str]  # of every good row, by line
    earlier: dict[int, Earlier]  # by line

    @property
    def new_lines(self) -> list[int]:
        return [line for line in self.digests if line not in self.earlier]

    @property
    def batches(self) -> list[Batch]:
        return list(Batch.objects.filter(id__in=self._batch_ids).order_by("-created_at")[:BATCHES_LISTED])

    @property
    def _batch_ids(self) -> set[UUID]:
        return {each.batch_id for each in self.earlier.values()}

    def need_choice(self, *, has_key: bool) -> bool:
        """Between two batches that both have a key, the keys say whether a row is the same."""
        return any(not (has_key and each.has_key) for each in self.earlier.values())

    def under_key(self, batch_key: str | None, row_keys: Mapping[int, Sequence[str]]) -> "Repeats":
        """A row that this very key has started with its values spelled otherwise is one that the keys cannot tell."""

        def is_respelled(line: int, each: Earlier) -> bool:
            return bool(batch_key and each.batch_key == batch_key and each.thread_key not in (None, *row_keys[line]))

        respelled = {
            line: each._replace(has_key=False) for line, each in self.earlier.items() if is_respelled(line, each)
        }
        return Repeats(self.digests, self.earlier | respelled)

    def findings(self) -> list[str]:
        found = [f"Already started: {_listed(list(self.earlier))}."]
        if new := self.new_lines:
            found.append(f"New: {_listed(new)}.")
            others = BatchRow.objects.filter(batch__in=self._batch_ids, state=RowState.STARTED).count()
            others -= sum(bool(each.thread_id) for each in self.earlier.values())
            if others > 0:
                found.append(
                    f"Started earlier and not found in this file: {count_of(others, 'row')}. A row that was changed "
                    "or erased since then counts as new, and would start a second time."
                )
        return found


class ChoiceNeeded(Refused):
    def __init__(self, repeats: Repeats) -> None:
        batches = [
            f"Batch {each.id}: {each.name}, started by {each.started_by_name} on {each.created_at:%Y-%m-%d}"
            for each in repeats.batches
        ]
        lines = [
            "Nothing was started, because an earlier batch has rows of this file.",
            *repeats.findings(),
            *batches,
            "Give --repeats skip to start just the new rows, or --repeats start to start every row again.",
        ]
        super().__init__("\n".join(lines))
        self.repeats = repeats


def find_repeats(flow: Flow[Any], checked: CheckedFile) -> Repeats:
    secret = checked_secret()
    _fill_in_digests(flow, secret)
    values = {row.line: _given(flow, row.values, generated=True) for row in checked.rows}
    digests = _digests(flow.name, values, secret)
    # A digest that was computed from a thread lacks the members whose default is generated.
    fewer = {row.line: _given(flow, row.values, generated=False) for row in checked.rows}
    rows = BatchRow.objects.filter(Q(thread__isnull=False, state=RowState.STARTED) | Q(held__isnull=False))
    variants = [(digests, rows)] if fewer == values else [(digests, rows), (_digests(flow.name, fewer, secret), rows)]
    for as_then, batches in _as_earlier_batches_read(flow, checked):
        variants.append((_digests(flow.name, as_then, secret), rows.filter(batch__input_defaults__in=batches)))

    earlier: dict[int, Earlier] = {}
    for variant, among in variants:
        latest = _latest(among, list(variant.values()))
        earlier = {line: latest[digest] for line, digest in variant.items() if digest in latest} | earlier
    return Repeats(digests, dict(sorted(earlier.items())))


def input_defaults(flow: Flow[Any]) -> Defaults:
    inputs = {name: flow.fields[name] for name in flow.graph.inputs}
    return {name: _comparable_digest(each.default) if each.has_default else None for name, each in inputs.items()}


def _as_earlier_batches_read(flow: Flow[Any], checked: CheckedFile) -> Iterator[tuple[dict[int, Any], list[Defaults]]]:
    """The rows as they counted before a deploy changed a default or added an input, with the batches of that time."""
    present = input_defaults(flow)
    stored = Batch.objects.filter(flow=flow.name).values_list("input_defaults", flat=True).distinct()
    if not (others := [each for each in stored if each is not None and each != present]):
        return
    cells = {(row.line, name): _comparable_digest(value) for row in checked.rows for name, value in row.values.items()}
    distinct = {(name, digest) for (_, name), digest in cells.items()}

    def left_out(defaults: Defaults) -> frozenset[tuple[str, str]]:
        return frozenset((name, digest) for name, digest in distinct if defaults.get(name, digest) == digest)

    alike: defaultdict[frozenset[tuple[str, str]], list[Defaults]] = defaultdict(list)
    for each in others:  # a default such as today's date makes many, and nearly all read this file as today's does
        alike[left_out(each)].append(each)
    alike.pop(left_out(present), None)
    for dropped, batches in alike.items():
        rows = {
            row.line: {
                name: value for name, value in row.values.items() if (name, cells[row.line, name]) not in dropped
            }
            for row in checked.rows
        }
        yield {line: _comparable(values, generated=True) for line, values in rows.items()}, batches


def _comparable_digest(value: object) -> str:
    return value_digest(_comparable(value, generated=True), with_classes=False)


def started_before(batch: Batch, rows: Iterable[BatchRow]) -> dict[str, Earlier]:
    """Earlier rows by digest. A repeat that a later batch started on purpose does not count."""
    started = BatchRow.objects.filter(thread__isnull=False, state=RowState.STARTED)
    others = started.exclude(repeat=RepeatChoice.START, batch__created_at__gt=batch.created_at)
    digests = [row.digest for row in rows if row.digest]
    # A later batch that was told to skip a pending row of this one has started it in its place, whatever its key.
    in_place = _latest(others.filter(repeat=RepeatChoice.SKIP, batch__created_at__gt=batch.created_at), digests)
    return _latest(others, digests) | {digest: each._replace(has_key=False) for digest, each in in_place.items()}


def forget_digests(**_: object) -> None:
    """Called when the secret changes. The next upload computes the digests again from the threads."""
    BatchRow.objects.filter(digest__gt="").update(digest=None)


def _latest(rows: QuerySet[BatchRow], digests: list[str]) -> dict[str, Earlier]:
    columns = ("digest", "batch__created_at", "batch", "line", "thread")
    keys = ("thread__key_digest", "batch__digest", "batch__key_digest")
    found: list[tuple[str, datetime, Earlier]] = []
    remaining = iter(digests)
    while some := list(islice(remaining, _DIGESTS_PER_QUERY)):
        matches = rows.filter(digest__in=some).values_list(*columns, *keys)
        for digest, at, batch, line, thread, thread_key, file_key, batch_key in matches:
            has_key = bool(thread_key or file_key)
            found.append((digest, at, Earlier(batch, line, thread, has_key, digest, batch_key, thread_key)))
    # Prefer a row that has a thread to one that is still pending.
    found.sort(key=lambda each: (each[2].thread_id is not None, each[1]))
    return {digest: earlier for digest, _, earlier in found}


def _digests(flow_name: str, rows: Mapping[int, object], secret: bytes) -> dict[int, str]:
    seen: Counter[str] = Counter()
    digests = {}
    for line, values in rows.items():
        digest = value_digest(values, with_classes=False)
        seen[digest] += 1
        digests[line] = keyed_hash(secret, f"repeat/1/{flow_name}/{digest}/{seen[digest]}")
    return digests


def _given(flow: Flow[Any], values: Mapping[str, Any], *, generated: bool) -> dict[str, object]:
    """An empty cell, a missing column and a default that is spelled out are all the same."""
    given = {name: _comparable(value, generated) for name, value in values.items()}
    defaults = {name: field.default for name, field in flow.fields.items() if field.has_default and name in given}
    return {
        name: value
        for name, value in given.items()
        if name not in defaults or value != _comparable(defaults[name], generated)
    }


def _comparable(value: Any, generated: bool) -> object:
    """Drop the defaults of nested members, and normalise what a spreadsheet may change when it saves a text."""
    match value:
        case str():
            return _comparable_text(value)
        case BaseModel():
            return {name: _comparable(member, generated) for name, member in _given_members(value, generated)}
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            # A dataclass does not record which of its members were given.
            constant = (dataclasses.MISSING, *_EMPTY_FACTORIES)
            kept = (field for field in dataclasses.fields(value) if field.default_factory in constant)
            return {field.name: _comparable(getattr(value, field.name), generated) for field in kept}
        case Mapping():
            return {name: _comparable(member, generated) for name, member in value.items()}
        case list() | tuple():
            return [_comparable(member, generated) for member in value]
    return value


def _given_members(model: BaseModel, generated: bool) -> Iterator[tuple[str, object]]:
    for name, member in model:
        field = type(model).model_fields.get(name)
        if field is None or field.is_required():
            is_given = True
        elif field.default_factory in (None, *_EMPTY_FACTORIES):
            is_given = member != field.get_default(call_default_factory=True)
        else:  # such as a random id, or the time
            is_given = generated and name in model.model_fields_set
        if is_given:
            yield name, member


def _comparable_text(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).split())
    if numeral := _NUMERAL.fullmatch(text):  # a spreadsheet saves 01234 as 1234, and 18.40 as 18.4
        sign, whole, fraction = numeral.groups("")
        return f"{sign}{whole.lstrip('0')}.{fraction.rstrip('0')}"
    return text


def _fill_in_digests(flow: Flow[Any], secret: bytes) -> None:
    """Compute missing digests, as for batches of release 0.1. This needs the flow's code, so a migration cannot."""
    readable = Q(thread__isnull=False, thread__erased_at=None) | Q(held__isnull=False)
    without_digest = BatchRow.objects.filter(readable, digest=None, batch__flow=flow.name).values("batch")
    for batch in Batch.objects.filter(id__in=without_digest):
        own = code_for(batch.fingerprint) or flow
        rows = batch.rows.filter(readable).order_by("line").values_list("line", "held", "thread", "thread__input_ref")
        values = {}
        for line, held, thread_id, input_ref in list(rows):
            stored = held["values"] if held else _stored_inputs(thread_id, input_ref)
            typed = {name: _decoded(own, name, value) for name, value in stored.items() if name in flow.graph.inputs}
            values[line] = _given(own, typed, generated=False)
        digests = _digests(flow.name, values, secret)
        with transaction.atomic():
            if Batch.objects.select_for_update().filter(id=batch.id).first():
                save_rows([BatchRow(batch=batch, line=line, digest=each) for line, each in digests.items()], ["digest"])
                forget_rows(batch.rows.filter(thread__erased_at__isnull=False))  # erased since they were read


def _stored_inputs(thread_id: UUID, input_ref: str) -> dict[str, Json]:
    patch = blobs.read_many(thread_id, [input_ref]).get(input_ref)
    return {change.field: change.value for change in unpack(patch)} if patch else {}


def _decoded(flow: Flow[Any], name: str, stored: Json) -> object:
    try:
        return flow.fields[name].decode(stored)
    except ValueError:  # it has the type of another version, whose code is gone
        return plain(stored)


def _listed(lines: list[int]) -> str:
    return f"{count_of(len(lines), 'row')}, on {listed_lines(lines)}"
