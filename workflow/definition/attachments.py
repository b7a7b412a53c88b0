"""`Attachment`, a file in a thread's state or in a message, and how stored JSON refers to one.

Stored JSON has a file's SHA-256 and not its bytes, so a step or a page that does not open the file never reads it. The
bytes are found by that digest: in this process for as long as something holds them, and otherwise in a store.
A value from outside always brings its bytes, so knowing a digest gives nobody the file.
"""

from __future__ import annotations

import hashlib
import io
import mimetypes
import os
import re
import tempfile
import weakref
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, Self, final

from pydantic import BaseModel, Field, PositiveInt
from pydantic_core import (
    PydanticSerializationError,
    PydanticSerializationUnexpectedValue,
    core_schema,
    from_json,
    to_json,
)

from workflow.config import config
from workflow.definition.stored_json import FILE, TAG, Json, file_in, plain, tagged
from workflow.errors import Unverified
from workflow.text import size_of

PIECE_BYTES = 512 * 1024
PDF, UNKNOWN_TYPE = "application/pdf", "application/octet-stream"
IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")  # that every browser draws, and that hold no script
MAX_NAME_LENGTH = 255

# A file's size says little about its tokens, so a budget reserves these unless `max_tokens` is set.
IMAGE_TOKENS, DOCUMENT_TOKENS = 50_000, 200_000

_MEDIA_TYPE = re.compile(r"[\w!#$&^.+-]{1,127}/[\w!#$&^.+-]{1,127}( ?;[ -~]{1,127})?", re.ASCII)
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF.{4}WEBP",
    PDF: rb"\s*%PDF-",
}
_FILE_TAG = re.compile(rb'"\$vidima": ?"file"')
_INLINE = re.compile(rb'\{"media_type":"[\w/]+","base64":"[\w+/=]*+"(?:,"max_tokens":\d+)?\}')


class FileTooLarge(ValueError):
    def __init__(self) -> None:
        super().__init__(f"a file can have at most {size_of(config().max_file_bytes)}")


class Content:
    """A file's bytes. Those that came in several pieces are in a temporary file without a name."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        digest, self.size = hashlib.sha256(), 0
        self._data = b""
        self._file: IO[bytes] | None = None
        for piece in filter(None, pieces):
            if self.size and self._file is None:
                self._file = self._temporary_file()
            if self._file is None:
                self._data = piece
            else:
                self._file.writelines([self._data, piece])
                self._data = b""
            digest.update(piece)
            self.size += len(piece)
        if self._file is not None:
            self._file.flush()
        self.sha256 = digest.hexdigest()

    def _temporary_file(self) -> IO[bytes]:
        closing = ExitStack()
        weakref.finalize(self, closing.close)
        return closing.enter_context(tempfile.TemporaryFile())

    def read(self, start: int, length: int) -> bytes:
        """Any number of threads may read at once."""
        return (
            self._data[start : start + length] if self._file is None else os.pread(self._file.fileno(), length, start)
        )

    def pieces(self) -> Iterator[bytes]:
        return (self.read(start, PIECE_BYTES) for start in range(0, self.size, PIECE_BYTES))

    def open(self) -> IO[bytes]:
        return io.BufferedReader(_Reader(self))

    @property
    def detected_type(self) -> str | None:
        """That of an image or a PDF, going by the first bytes."""
        start = self.read(0, 64)
        return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, start, re.DOTALL)), None)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class _Reader(io.RawIOBase):
    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._content.size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._content.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


stores: list[Callable[[str], Content | None]] = []  # each finds a stored file by its SHA-256, and checks it
_held: weakref.WeakValueDictionary[str, Content] = weakref.WeakValueDictionary()


def content_of(sha256: str) -> Content:
    """Raises `Unverified` if the file is missing, as an erased one is, or was altered."""
    if content := _held.get(sha256) or next(filter(None, (find(sha256) for find in stores)), None):
        return _held.setdefault(sha256, content)
    raise Unverified(f"file {sha256[:12]} is missing")


@dataclass(frozen=True, kw_only=True)
class _Description:
    media_type: str
    name: str = ""
    size: int
    sha256: str
    max_tokens: int | None = None


@final
class Attachment:
    """A file of any media type. `max_tokens` is what a budget reserves when a model is given it."""

    __slots__ = ("_about", "_content")

    def __init__(self, about: _Description, content: Content | None) -> None:
        """Use `of`, `from_file` or `from_stream`."""
        self._about, self._content = about, content

    @classmethod
    def of(cls, data: bytes, media_type: str, *, name: str = "", max_tokens: int | None = None) -> Self:
        return cls._new([bytes(data)], media_type, name, max_tokens)

    @classmethod
    def from_file(
        cls, path: str | PathLike[str], *, media_type: str | None = None, max_tokens: int | None = None
    ) -> Self:
        """The file is copied, so it may then be changed or deleted."""
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > config().max_file_bytes:
                raise FileTooLarge
            return cls.from_stream(file, name=Path(path).name, media_type=media_type, max_tokens=max_tokens)

    @classmethod
    def from_stream(
        cls, file: IO[bytes], *, name: str = "", media_type: str | None = None, max_tokens: int | None = None
    ) -> Self:
        """Without `media_type`, it is taken from the name and the first bytes."""
        return cls._new(iter(partial(file.read, PIECE_BYTES), b""), media_type, name, max_tokens)

    @classmethod
    def _new(cls, pieces: Iterable[bytes], media_type: str | None, name: str, max_tokens: int | None) -> Self:
        if media_type is not None and not _MEDIA_TYPE.fullmatch(media_type):
            raise ValueError("a media type looks like application/pdf")
        if len(name) > MAX_NAME_LENGTH:
            raise ValueError(f"a file's name can have at most {MAX_NAME_LENGTH} characters")
        if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
            raise ValueError("max_tokens is a whole number above zero")
        content = Content(_within_limit(pieces))
        content = _held.setdefault(content.sha256, content)
        about = _Description(
            media_type=(media_type or _guessed_type(name, content)).lower(),
            name=name.encode(errors="replace").decode(),
            size=content.size,
            sha256=content.sha256,
            max_tokens=max_tokens,
        )
        return cls(about, content)

    @property
    def media_type(self) -> str:
        return self._about.media_type

    @property
    def name(self) -> str:
        return self._about.name

    @property
    def size(self) -> int:
        return self._about.size

    @property
    def sha256(self) -> str:
        return self._about.sha256

    @property
    def max_tokens(self) -> int | None:
        return self._about.max_tokens

    @property
    def data(self) -> bytes:
        content = self._loaded()
        return content.read(0, content.size)

    @property
    def base64(self) -> str:
        return b64encode(self.data).decode()

    def open(self) -> IO[bytes]:
        """A binary file to read, for when `data` would take too much memory."""
        return self._loaded().open()

    def _loaded(self) -> Content:
        self._content = self._content or content_of(self.sha256)
        return self._content

    @property
    def reserved_tokens(self) -> int:
        if self.media_type.startswith("image/"):
            return self.max_tokens or IMAGE_TOKENS
        is_text = self.media_type.startswith("text/") or self.media_type.endswith(("json", "xml", "yaml", "toml"))
        return self.max_tokens or (self.size if is_text else DOCUMENT_TOKENS)  # text has no more tokens than bytes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Attachment) and self._about == other._about

    def __hash__(self) -> int:
        return hash(self._about)

    def __repr__(self) -> str:
        return f"Attachment({', '.join(f'{name}={value!r}' for name, value in _members(self._about).items())})"

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_given, (as_given(self),)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        member, text = core_schema.typed_dict_field, core_schema.str_schema()
        given = {
            "media_type": member(text),
            "base64": member(text),
            "name": member(text, required=False),
            "max_tokens": member(core_schema.nullable_schema(core_schema.int_schema(gt=0)), required=False),
        }
        return core_schema.no_info_wrap_validator_function(
            lambda value, validate: value if isinstance(value, cls) else _from_given(validate(value)),
            core_schema.typed_dict_schema(given),
            serialization=core_schema.plain_serializer_function_ser_schema(_serialized, info_arg=True),
        )


def _within_limit(pieces: Iterable[bytes]) -> Iterator[bytes]:
    left = config().max_file_bytes
    for piece in pieces:
        if (left := left - len(piece)) < 0:
            raise FileTooLarge
        yield piece


def _guessed_type(name: str, content: Content) -> str:
    named, compression = mimetypes.guess_type(f"file{Path(name).suffix}")
    if named and named not in _SIGNATURES and not compression:
        return named
    return content.detected_type or (None if compression else named) or UNKNOWN_TYPE


def _members(about: _Description) -> dict[str, Any]:
    return {name: value for name, value in vars(about).items() if value or name == "size"}


# From and to other programs, with the bytes in base64.


def _from_given(given: Mapping[str, Any]) -> Attachment:
    try:
        data = b64decode("".join(given["base64"].split()), validate=True)
    except ValueError:
        raise ValueError("`base64` is not valid base64") from None
    return Attachment.of(data, given["media_type"], name=given.get("name", ""), max_tokens=given.get("max_tokens"))


def as_given(file: Attachment) -> dict[str, Any]:
    optional = {name: value for name in ("name", "max_tokens") if (value := getattr(file, name))}
    return {"media_type": file.media_type, "base64": file.base64, **optional}


def _serialized(value: object, info: core_schema.SerializationInfo) -> Json:
    if not isinstance(value, Attachment):
        raise PydanticSerializationUnexpectedValue("expected an Attachment")  # so a union tries its next member
    return info.context.refer_to(value) if isinstance(info.context, _References) else as_given(value)


def attach(values: dict[str, Any], path: str, file: Attachment) -> None:
    """Put a file into JSON at a path such as `scan`, `pages.0` or `invoice.lines.2.receipt`. Raises `ValueError`."""
    keys: list[str] = path.split(".")
    holder: Any = values
    for key, following in zip(keys, [*keys[1:], None], strict=True):
        new: Any = file if following is None else [] if following.isdecimal() else {}
        if isinstance(holder, dict) and key:
            if holder.get(key) is None:
                holder[key] = new
            holder = holder[key]
        elif isinstance(holder, list) and key.isdecimal() and len(key) < 6 and int(key) <= len(holder):
            if int(key) == len(holder):
                holder.append(new)
            holder = holder[int(key)]
        else:
            raise ValueError("the input has no such place; number the files of a list from 0, in order")
    if holder is not file:
        raise ValueError("it has a value already; name the files of a list as in pages.0 and pages.1")


# In stored JSON.


class InlineFile(BaseModel):
    """How release 0.1 stored a file. Fingerprints still describe an `Attachment` by it, so they did not change."""

    media_type: Literal["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]
    base64: str
    max_tokens: PositiveInt | None = Field(default=None, exclude_if=lambda value: not value)


class Holding(dict[str, Any]):
    """Stored JSON that keeps the bytes of its files in this process, since no store may have them yet."""

    held: Iterable[Content | None] = ()


class JsonWithFiles(bytes):
    """The same for JSON text. A thread that stores it also stores each of `files`."""

    files: dict[str, Content | None]  # by SHA-256


def to_stored(file: Attachment) -> Json:
    stored = Holding(tagged(FILE, _members(file._about)))
    stored.held = [file._content]
    return stored


def from_stored(stored: Json) -> Attachment:
    if (about := file_in(stored)) is not None:
        return Attachment(_Description(**about), _held.get(about["sha256"]))
    inline = InlineFile.model_validate(stored)
    content = Content([b64decode(inline.base64)])
    described = _Description(
        media_type=inline.media_type, size=content.size, sha256=content.sha256, max_tokens=inline.max_tokens
    )
    return Attachment(described, _held.setdefault(content.sha256, content))


def files_in(stored: Json) -> Iterator[dict[str, Any]]:
    """The members of each file in a stored value, in order."""
    if (about := file_in(stored)) is not None:
        yield about
    elif isinstance(stored, dict | list | tuple):
        members = stored.values() if isinstance(stored, dict) else stored
        yield from chain.from_iterable(files_in(each) for each in members if type(each) is not str)


def plain_with(stored: Json, convert: Callable[[Attachment], Any] = lambda file: file) -> Any:
    """As `plain`, with what `convert` gives in the place of each file. By default, it is then valid as an input."""

    def replaced(value: Json) -> Any:
        if file_in(value) is not None:
            return convert(from_stored(value))
        if isinstance(value, dict):
            return {key: replaced(member) for key, member in value.items()}
        return [replaced(item) for item in value] if isinstance(value, list) else value

    return plain(replaced(stored))


def with_files(body: bytes, *, load: bool = False) -> bytes:
    """`body` must be stored JSON, in which only a codec can have written a tag. `load` raises `Unverified`."""
    if not _FILE_TAG.search(body):
        return body
    digests = (about["sha256"] for about in files_in(from_json(body)))
    return _holding(body, {digest: content_of(digest) if load else _held.get(digest) for digest in digests})


def files_as_base64(stored: Json) -> list[str]:
    """For values that are kept before any thread has them."""
    contents = map(content_of, dict.fromkeys(about["sha256"] for about in files_in(stored)))
    return [b64encode(content.read(0, content.size)).decode() for content in contents]


def holding_base64(values: dict[str, Json], files: Iterable[str]) -> dict[str, Json]:
    """The values, with the files that `files_as_base64` gave for them."""
    holding = Holding(values)
    holding.held = [_held.setdefault(each.sha256, each) for each in (Content([b64decode(text)]) for text in files)]
    return holding


def digests_in(body: bytes) -> list[str]:
    return list(body.files) if isinstance(body, JsonWithFiles) else []


def _holding(body: bytes, files: dict[str, Content | None]) -> bytes:
    if not files:
        return body
    holding = JsonWithFiles(body)
    holding.files = files
    return holding


# In the record of a call's request.


@dataclass
class _References:
    with_names: bool
    files: dict[str, Content | None] = field(default_factory=dict)

    def refer_to(self, file: object) -> Json:
        if not isinstance(file, Attachment):
            raise PydanticSerializationError(f"Unable to serialize unknown type: {type(file)}")
        self.files[file.sha256] = file._loaded()
        return {TAG: FILE, "value": _members(file._about if self.with_names else replace(file._about, name=""))}


def request_json(value: object, *, with_names: bool = True) -> bytes:
    """Pydantic's JSON, with a reference for each file. A model or a user may have written anything else in it."""
    references = _References(with_names)
    body = to_json(value, bytes_mode="base64", context=references, fallback=references.refer_to)
    return _holding(body, references.files)


def as_recorded_now(request: bytes) -> bytes:
    """A request that release 0.1 recorded, with references in the place of its files in base64."""
    if b'"base64":"' not in request:
        return request

    def reference(found: re.Match[bytes]) -> bytes:
        try:
            return to_json(to_stored(from_stored(from_json(found[0]))))
        except ValueError:  # some other object with these members
            return found[0]

    return _INLINE.sub(reference, request)
