"""Idempotency keys for starting a thread and sending a value, and the test of whether a call is a repeat.

A key is often a customer's id, so it is stored as a keyed hash. Beside it are two digests of the call's values: as
they were given, and as their types read them. Neither includes defaults, so a repeat still matches after a deploy or
an erasure, and where a default is a time or a random id.
"""

import dataclasses
import json
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context, Decimal
from enum import Enum
from functools import partial
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from workflow.caching import cached_property
from workflow.definition.attachments import Attachment
from workflow.definition.converters import Unstorable
from workflow.definition.graph import Change, Verb
from workflow.definition.state import Fields
from workflow.definition.stored_json import Json
from workflow.errors import InvalidInput, Refused
from workflow.machine import waits
from workflow.machine.enums import Actor
from workflow.machine.patches import pack
from workflow.machine.state import ThreadState
from workflow.signing.canonical import sha256
from workflow.signing.keys import keyed_hash

_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])


class KeyReused(Refused):
    """A key was used again with different values."""


@dataclasses.dataclass(frozen=True)
class Key:
    text: str = dataclasses.field(repr=False)
    secret: bytes = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise Refused(f"A key must be text, not {type(self.text).__name__}.")

    @property
    def digest(self) -> str:
        # The inner hash is what release 0.1 stored, so a migration could convert its keys.
        return keyed_hash(self.secret, text_digest(self.text))

    def digest_with(self, label: str, value: object) -> str:
        """A digest of the value. Checking a guess at the value requires both the key and the secret."""
        return keyed_hash(self.secret, json.dumps([label, self.text, value_digest(value)]))[:32]


class Given:
    """External values for `fields`, by name. Each is validated once, when first needed."""

    def __init__(self, fields: Fields, values: Mapping[str, object], *, validated: bool = False) -> None:
        self._fields, self._values, self._validated = fields, values, validated

    @cached_property
    def _read(self) -> tuple[dict[str, Any], dict[str, Json], dict[str, str]]:
        typed, stored, problems = {}, {}, {}
        known = f"the inputs are {', '.join(self._fields)}" if self._fields else "the flow takes none"
        for name, value in self._values.items():
            if (field := self._fields.get(name)) is None:
                problems[str(name)] = f"no such input; {known}"
                continue
            try:
                typed[name] = value if self._validated else field.codec.parse(value)
                stored[name] = field.codec.store([typed[name]])[0]
            except Unstorable as error:
                problems[name] = str(error)
        for name, field in self._fields.items():
            if name not in self._values and not field.has_default:
                problems[name] = "this input is required"
        return typed, stored, problems

    def typed(self) -> dict[str, Any]:
        """Raises `InvalidInput`."""
        typed, _, problems = self._read
        if problems:
            raise InvalidInput(problems)
        return typed

    def stored(self) -> dict[str, Json]:
        """Raises `InvalidInput`."""
        self.typed()
        return self._read[1]

    def digests(self, key: Key) -> list[str]:
        typed = self.typed()
        return [key.digest_with("given", self._values), key.digest_with("typed", typed)]

    def repeats(self, key: Key, digests: Sequence[str] | None, read_first: Callable[[], Json | None]) -> bool:
        """Whether these values equal those of the first call with `key`.

        `digests` are that call's; a key from release 0.1 has none. `read_first` gives its stored values by name, or
        None once they are erased. Raises `InvalidInput`.
        """
        # Before validating: a date that had to be in the future may have passed since.
        if digests and key.digest_with("given", self._values) in digests:
            return True
        if digests and key.digest_with("typed", self.typed()) in digests:
            return True
        if (first := read_first()) is None:
            return not digests
        if digests:
            # One call may have spelled out a default that the other left out.
            defaults = {name: field.default for name, field in self._fields.items() if field.has_default}
            return bool(_canonical(defaults | self.typed(), with_defaults=True) == self._decoded(first))
        # Nothing says which of the stored values were defaults, so only what is given now is compared.
        as_stored = all(
            name in first and _canonical(value) == _canonical(first[name]) for name, value in self._values.items()
        )
        return as_stored or _is_part_of(_Members(_canonical(self.typed())), self._decoded(first))

    def _decoded(self, stored: Mapping[str, Json]) -> Json:
        fields = {name: field for name, field in self._fields.items() if name in stored}
        try:
            values = {name: field.codec.decode([stored[name]])[0] for name, field in fields.items()}
        except ValueError:  # they are of another version's types
            return None
        return _canonical(values, with_defaults=True)


def deliver_once(
    state: ThreadState, wait: str, given: Given, key: Key | None, read_blob: Callable[[str], bytes], *, by: Actor
) -> bool:
    """False for a repeat. Raises `KeyReused` if the key brought another value."""
    (into,) = state.graph.nodes[wait].writes
    if key and (first := state.loader.delivery(wait, key.digest)):

        def read_first() -> Json | None:
            return None if state.thread.erased_at else {into: waits.value_in(read_blob(first.patch_ref))}

        if not given.repeats(key, first.value_digests, read_first):
            raise KeyReused(f"This key has already brought another value to {wait}, so nothing was sent.")
        return False
    patch = pack([Change(Verb.APPEND, into, [given.stored()[into]])])
    digests = given.digests(key) if key else None
    waits.deliver(state, wait, patch, key.digest if key else None, by=by, value_digests=digests)
    return True


def text_digest(text: str) -> str:
    return sha256(text.encode(errors="backslashreplace"))


def value_digest(value: object, *, with_classes: bool = True) -> str:
    """The same for equal values, whatever the order of members and the spelling of numbers. Defaults are left out."""
    try:
        return sha256(_as_text(_canonical(value, with_classes=with_classes)).encode())
    except RecursionError:
        return _unique(value)


class _Members(dict[str, Any]):
    """Named values, some of which may have been left to their defaults."""


def _canonical(value: Any, *, with_defaults: bool = False, with_classes: bool = True) -> Json:
    inner = partial(_canonical, with_defaults=with_defaults, with_classes=with_classes)
    # Two classes of a union may differ in nothing but their defaults.
    kind = {"class": type(value).__name__} if with_classes else {}
    match value:
        case Secret() | SecretStr() | SecretBytes():
            return inner(value.get_secret_value())
        case RootModel():
            return inner(value.root)
        case BaseModel():
            given = {name: member for name, member in value if with_defaults or not _is_default(value, name, member)}
            return _Members(inner(given) | kind)
        case _ if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return inner({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}) | kind
        case Mapping():
            return {_as_text(inner(name)): inner(member) for name, member in value.items()}
        case set() | frozenset():
            return sorted(map(inner, value), key=_as_text)
        case list() | tuple() | deque():
            return list(map(inner, value))
    return _scalar(value)


def _scalar(value: Any) -> str | bool | None:
    match value:
        case Enum():
            return _scalar(value.value)
        case None | bool():
            return value
        case int() | float() | Decimal():
            return f"number {_EXACT.normalize(Decimal(str(value) if isinstance(value, float) else value))}"
        case bytes() | bytearray() | Attachment():
            return f"file {value!r}" if isinstance(value, Attachment) else f"bytes {value.hex()}"
        case datetime() if value.utcoffset() is not None:
            return f"time {value - datetime.min.replace(tzinfo=UTC)}"
        case Iterator():  # reading it here would consume it before validation
            return _unique(value)
    return f"text {value if isinstance(value, str) else to_jsonable_python(value, fallback=_unique)}"


def _is_default(model: BaseModel, name: str, value: object) -> bool:
    """A member that was never set may have been changed in place, if it is a container or a model."""
    if name in model.model_fields_set:
        return False
    if isinstance(value, BaseModel):
        return all(_is_default(value, *pair) for pair in value)
    if isinstance(value, Hashable):
        return True
    field = type(model).model_fields[name]
    return bool(value == field.get_default(call_default_factory=True, validated_data=dict(model)))


def _is_part_of(part: Json, whole: Json) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        names_fit = part.keys() <= whole.keys() if isinstance(part, _Members) else part.keys() == whole.keys()
        return names_fit and all(_is_part_of(member, whole[name]) for name, member in part.items())
    if isinstance(part, list) and isinstance(whole, list):
        return len(part) == len(whole) and all(map(_is_part_of, part, whole))
    return bool(part == whole)


def _as_text(canonical: Json) -> str:
    return json.dumps(canonical, sort_keys=True)


def _unique(_: object) -> str:
    """A placeholder for a value that cannot be compared. It equals no other value."""
    return uuid4().hex
