"""The stored form of content: salted blobs, and the parts that let a thread store a message or a file once.

A blob that an event names has a random salt. Its body is the content itself, or `MARKER` and a JSON list of parts,
which are joined to give the content. A part is literal text, or `{kind: digest}`, which refers to a shared blob.

A shared blob's salt is derived from its body and from the salt of the thread's input, so equal bodies get one digest in
a thread. No event names a shared blob, and erasure deletes the input's salt with the rest.
"""

import base64
import hmac
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol
from uuid import UUID

from msgspec import Struct
from pydantic_core import from_json, to_json

from workflow.errors import Unverified
from workflow.signing.canonical import sha256

SALT_BYTES = 16
MARKER = b"\xffparts"  # not UTF-8, so no text or JSON starts with it
MIN_MESSAGE_BYTES = 256  # below this, a reference and a row cost as much as a copy
MIN_VALUE_BYTES = 4096  # in a thread without calls, where little is repeated
MIN_LOOKUP_BYTES = 4096  # less is sent again, and skipped by the commit, since a query would cost more
GROUP_SIZE = 8
MAX_CONTENT_BYTES = 2**30
MAX_KEPT_BYTES = 16 * 2**20  # by a reader, from one read to the next

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_BASE64 = re.compile(rb'"(?:([A-Za-z0-9+/]++)|[\w-]++)={0,2}"')


class PartKind(StrEnum):
    """How a shared blob appears in the content that refers to it."""

    CONTENT = "content"  # as it is, with its own parts joined
    TEXT = "text"  # as a JSON string
    BASE64 = "base64"  # a file, as a JSON string
    BASE64URL = "base64url"
    FILE = "file"  # as nothing: it lists the pieces of a file that the content names by its SHA-256
    PIECE = "piece"  # only in such a list


class Reference(NamedTuple):
    kind: PartKind
    digest: str


Part = bytes | Reference

_WRITTEN_AS: dict[PartKind, Callable[[bytes], bytes]] = {
    PartKind.TEXT: lambda body: to_json(body.decode()),
    PartKind.BASE64: lambda body: b'"%b"' % base64.b64encode(body),
    PartKind.BASE64URL: lambda body: b'"%b"' % base64.urlsafe_b64encode(body),
}


class BlobRecord(Struct, kw_only=True, frozen=True):
    chain: UUID
    digest: str
    salt: bytes
    body: bytes


class Listed(NamedTuple):
    """JSON around a list that later content will extend. Each item is JSON, and commas go between them."""

    before: bytes
    items: Sequence[bytes]
    after: bytes
    leading: int = 0  # how many of the first items later content may replace

    def joined(self) -> bytes:
        return b"".join([self.before, b",".join(self.items), self.after])


def new_blob(chain: UUID, body: bytes, salt: bytes | None = None) -> BlobRecord:
    salt = salt or os.urandom(SALT_BYTES)
    return BlobRecord(chain=chain, digest=sha256(salt + body), salt=salt, body=body)


def checked_body(digest: str, salt: bytes, body: bytes) -> bytes:
    if len(salt) != SALT_BYTES or sha256(salt + body) != digest:
        raise Unverified(f"the content of blob {digest[:12]} has been altered")
    return body


class StoredBlobs(Protocol):
    def salt_of(self, digest: str) -> bytes | None: ...
    def blobs_among(self, digests: Collection[str]) -> Collection[str]: ...


class BlobWriter:
    """Turns one thread's content into blobs. It remembers what it returned, so discard it if a commit fails."""

    def __init__(self, chain: UUID, stored: StoredBlobs) -> None:
        self._chain, self._stored = chain, stored
        self._input_ref = ""
        self._key = b""
        self._known: set[str] = set()
        self._new: dict[str, BlobRecord] = {}
        self._items: dict[bytes, tuple[Part, ...]] = {}
        self._groups: dict[tuple[tuple[Part, ...], ...], tuple[Part, ...]] = {}

    def of_input(self, content: bytes) -> list[BlobRecord]:
        """As `of_json`. Text stays in place, because lists of threads show the start of each input."""
        self._key = os.urandom(SALT_BYTES)
        parts = self._split(content, MIN_MESSAGE_BYTES, files_only=True)
        shared, self._new = self._new, {}
        self._known.update(shared)
        return [*shared.values(), new_blob(self._chain, packed(parts), self._key)]

    def of_json(self, content: bytes, input_ref: str, *, min_bytes: int) -> list[BlobRecord]:
        """The blobs that the thread may lack for this content. The last is the one for an event to name."""
        if len(content) < min_bytes:
            return [new_blob(self._chain, content)]
        self._input_ref = input_ref
        if content.startswith(b"[") and (listed := _as_listed(content)):
            return self.of_list(listed, input_ref)
        return self._blobs(self._split(content, min_bytes))

    def of_reply(self, content: bytes, input_ref: str) -> list[BlobRecord]:
        """A reply without long strings is shared whole, since it may come back as the text of a message."""
        self._input_ref = input_ref
        parts = self._split(content, MIN_MESSAGE_BYTES)
        return self._blobs(self._as_one(parts) if parts == [content] else parts)

    def of_list(self, content: Listed, input_ref: str) -> list[BlobRecord]:
        """Items are grouped into a tree from the first, so a longer list shares every full group of a shorter one."""
        self._input_ref = input_ref
        level = [self._items.get(item) or self._item(item) for item in content.items]
        leading, level = level[: content.leading], level[content.leading :]
        rest: list[tuple[Part, ...]] = []
        while level:
            full = len(level) - len(level) % GROUP_SIZE
            rest = level[full:] + rest
            level = [self._group(tuple(level[start : start + GROUP_SIZE])) for start in range(0, full, GROUP_SIZE)]
        return self._blobs([content.before, *_with_commas(leading + rest), *self._as_one([content.after])])

    def _item(self, item: bytes) -> tuple[Part, ...]:
        self._items[item] = self._as_one(self._split(item, MIN_MESSAGE_BYTES))
        return self._items[item]

    def _group(self, members: tuple[tuple[Part, ...], ...]) -> tuple[Part, ...]:
        if members not in self._groups:
            self._groups[members] = self._as_one(_with_commas(members))
        return self._groups[members]

    def _as_one(self, parts: Sequence[Part]) -> tuple[Part, ...]:
        """A reference to the parts, unless they are short."""
        body = packed(parts)
        return tuple(parts) if len(body) < MIN_MESSAGE_BYTES else (self._share(PartKind.CONTENT, body),)

    def _split(self, content: bytes, min_bytes: int, *, files_only: bool = False) -> list[Part]:
        """Replace each long JSON string with a reference."""
        parts: list[Part] = []
        done = 0
        for string in _STRING.finditer(content) if _is_json(content, min_bytes) else ():
            if string.end() - string.start() < min_bytes:
                continue
            kind, body = _unwritten(string[0])
            if not (files_only and kind == PartKind.TEXT) and _WRITTEN_AS[kind](body) == string[0]:
                parts += [content[done : string.start()], self._share(kind, body)]
                done = string.end()
        return [*parts, content[done:]]

    def _share(self, kind: PartKind, body: bytes) -> Reference:
        self._key = self._key or self._stored.salt_of(self._input_ref) or os.urandom(SALT_BYTES)
        blob = new_blob(self._chain, body, hmac.digest(self._key, body, "sha256")[:SALT_BYTES])
        if blob.digest not in self._known:
            self._new[blob.digest] = blob
        return Reference(kind, blob.digest)

    def _blobs(self, parts: Sequence[Part]) -> list[BlobRecord]:
        shared, self._new = self._new, {}
        is_large = sum(len(blob.body) for blob in shared.values()) >= MIN_LOOKUP_BYTES
        present = self._stored.blobs_among(shared) if is_large else ()
        self._known.update(shared)
        lacking = [blob for digest, blob in shared.items() if digest not in present]
        return [*lacking, new_blob(self._chain, packed(parts))]


def _is_json(content: bytes, min_bytes: int) -> bool:
    """Whether it is long enough to search, and valid, so that quotes in it delimit strings."""
    if len(content) < min_bytes:
        return False
    try:
        from_json(content, cache_strings=False)
    except ValueError:
        return False
    return True


def _as_listed(content: bytes) -> Listed | None:
    if not _is_json(content, 0):
        return None
    listed = Listed(b"[", [to_json(item) for item in from_json(content)], b"]")
    return listed if listed.joined() == content else None


def _unwritten(string: bytes) -> tuple[PartKind, bytes]:
    """The file or text that a JSON string holds."""
    if len(string) % 4 == len('""') and (found := _BASE64.fullmatch(string)):
        kind, body = PartKind.BASE64 if found[1] else PartKind.BASE64URL, base64.urlsafe_b64decode(string[1:-1])
        if _WRITTEN_AS[kind](body) == string:
            return kind, body
    return PartKind.TEXT, from_json(string).encode()


def _with_commas(members: Iterable[Sequence[Part]]) -> list[Part]:
    return [part for member in members for part in (b",", *member)][1:]


def packed(parts: Sequence[Part]) -> bytes:
    if len(literals := [part for part in parts if isinstance(part, bytes)]) == len(parts):
        return b"".join(literals)
    listed: list[str | dict[str, str]] = []
    for part in filter(None, parts):
        if isinstance(part, Reference):
            listed.append({part.kind: part.digest})
        elif listed and isinstance(listed[-1], str):
            listed[-1] += part.decode()
        else:
            listed.append(part.decode())
    return MARKER + to_json(listed)


def parts_of(body: bytes, *, cut_short: bool = False) -> list[Part]:
    """With `cut_short`, `body` is only the start of a blob, and a part that it ends within may be wrong."""
    if not body.startswith(MARKER):
        return [body]
    listed = body[len(MARKER) :]
    try:
        if cut_short:
            found = from_json(listed.decode(errors="ignore"), allow_partial="trailing-strings")
        else:
            found = from_json(listed)
        return [part.encode() if isinstance(part, str) else _reference(part) for part in found if part]
    except (AttributeError, TypeError, ValueError):
        raise Unverified("a blob's list of parts is malformed") from None


def content_parts(body: bytes, *, cut_short: bool = False) -> list[Part]:
    """As `parts_of`, without the references to files, which add nothing to the content."""
    parts = parts_of(body, cut_short=cut_short)
    return [part for part in parts if isinstance(part, bytes) or part.kind not in (PartKind.FILE, PartKind.PIECE)]


def _reference(part: dict[str, str]) -> Reference:
    ((kind, digest),) = part.items()
    return Reference(PartKind(kind), str(digest))


def references_in(body: bytes) -> list[Reference]:
    return [part for part in parts_of(body) if isinstance(part, Reference)]


def shared_by(named: Iterable[str], bodies: Mapping[str, bytes]) -> Iterator[tuple[str, str]]:
    """Yield each blob that the named ones refer to, at any depth, with a named one that needs it.

    `bodies` must hold the blobs that start with `MARKER`.
    """
    seen: set[Reference] = set()
    for root in named:
        unread = [root]
        while unread:
            for reference in references_in(bodies.get(unread.pop(), b"")):
                if reference not in seen:
                    seen.add(reference)
                    yield reference.digest, root
                    if reference.kind in (PartKind.CONTENT, PartKind.FILE):
                        unread.append(reference.digest)


class BlobReader:
    """Joins parts into content. It keeps the shared blobs that it has decoded, and makes one fetch for each depth."""

    def __init__(self, fetch: Callable[[Collection[str]], Mapping[str, bytes]]) -> None:
        """`fetch` returns at least those of the digests' bodies that exist."""
        self._fetch = fetch
        self._shared: dict[Reference, bytes] = {}
        self._kept_bytes = 0

    def read(self, digest: str) -> bytes:
        if (content := self.read_many([digest]).get(digest)) is None:
            raise _missing(digest)
        return content

    def read_many(self, digests: Collection[str]) -> dict[str, bytes]:
        """Leaves out a blob that is missing, as erased ones are. Raises `Unverified` if a part of one is missing."""
        if self._kept_bytes > MAX_KEPT_BYTES:  # or reading a whole thread, as an export does, would hold all of it
            self._shared, self._kept_bytes = {}, 0
        bodies = self._fetch(digests)
        found = [digest for digest in digests if digest in bodies]
        return dict(zip(found, self._join([bodies[digest] for digest in found]), strict=True))

    def _join(self, bodies: Sequence[bytes]) -> list[bytes]:
        each_parts = [content_parts(body) for body in bodies]
        references = (part for parts in each_parts for part in parts if isinstance(part, Reference))
        if lacking := {reference for reference in references if reference not in self._shared}:
            self._load(lacking)
        return [self._joined(parts) for parts in each_parts]

    def _load(self, references: Collection[Reference]) -> None:
        bodies = self._fetch({digest for _, digest in references})
        for reference in references:
            if reference.digest not in bodies:
                raise _missing(reference.digest)
            if reference.kind != PartKind.CONTENT:
                self._shared[reference] = _WRITTEN_AS[reference.kind](bodies[reference.digest])
        nested = [reference for reference in references if reference.kind == PartKind.CONTENT]
        self._shared.update(zip(nested, self._join([bodies[digest] for _, digest in nested]), strict=True))
        self._kept_bytes += sum(len(self._shared[reference]) for reference in references)

    def _joined(self, parts: Sequence[Part]) -> bytes:
        pieces = [part if isinstance(part, bytes) else self._shared[part] for part in parts]
        if sum(map(len, pieces)) > MAX_CONTENT_BYTES:
            raise Unverified(f"a blob's parts join to more than {MAX_CONTENT_BYTES // 2**30} GiB")
        return b"".join(pieces)


def _missing(digest: str) -> Unverified:
    return Unverified(f"blob {digest[:12]} is missing")
