"""Reading a zip file from a stranger: nothing is unpacked to disk, and nothing beyond a size that was agreed first."""

import hashlib
import os
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile

from workflow.errors import Refused, Unverified

MAX_DIRECTORY_BYTES = 64 * 2**20  # about half a million files
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_PIECE_BYTES = 16 * 2**20  # of a line, or of a file that is read whole
_END_RECORD_BYTES = 22
_UNREADABLE = (BadZipFile, EOFError, NotImplementedError, OSError, RuntimeError, ValueError, zlib.error)


class Archive:
    def __init__(self, zip_file: ZipFile) -> None:
        self._zip = zip_file
        entries = zip_file.infolist()
        if min((entry.header_offset for entry in entries), default=0):
            raise Unverified("the zip has other data before its first file")
        if twice := [name for name, count in Counter(zip_file.namelist()).items() if count > 1]:
            raise Unverified(f"{twice[0]} is in the zip twice")
        if any(entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
            raise Unverified("the zip uses a compression other than deflate")
        if sum(entry.file_size for entry in entries) > MAX_UNPACKED_BYTES:
            raise Unverified(f"the zip would unpack to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB")
        # Zipping an unpacked bundle again adds an entry for its folder.
        self._unread = {entry.filename for entry in entries if (entry.filename, entry.file_size) != ("content/", 0)}

    def check(self, name: str, size: int, digest: str, *, salt: bytes = b"") -> None:
        with self._open(name, at_most=size) as file:
            if hashlib.file_digest(file, lambda: hashlib.sha256(salt)).hexdigest() != digest:  # type: ignore[call-overload]
                raise Unverified(f"{name} was changed")

    def read(self, name: str, *, at_most: int = MAX_PIECE_BYTES) -> bytes:
        with self._open(name, at_most=at_most) as file:
            return file.read(at_most)

    def lines(self, name: str) -> Iterator[bytes]:
        with self._open(name, at_most=MAX_UNPACKED_BYTES) as file:
            while line := file.readline(MAX_PIECE_BYTES):
                if not line.endswith(b"\n"):
                    raise Unverified(f"{name} has a line that is too long, or cut short")
                yield line

    def check_nothing_else(self) -> None:
        if self._unread:
            raise Unverified(f"{min(self._unread)} was added")

    @contextmanager
    def _open(self, name: str, *, at_most: int) -> Iterator[IO[bytes]]:
        try:
            entry = self._zip.getinfo(name)
        except KeyError:
            raise Unverified(f"{name} is missing") from None
        if entry.file_size > at_most:
            raise Unverified(f"{name} was changed: it has {entry.file_size:,} bytes, and may have {at_most:,}")
        self._unread.discard(name)
        try:
            with self._zip.open(entry) as file:
                yield file
        except _UNREADABLE:
            raise Unverified(f"{name} is damaged or encrypted") from None


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from error
    with file:
        try:
            _check_end_record(file)
            zip_file = ZipFile(file)
        except _UNREADABLE:
            raise Unverified("it is not a zip file, or is cut short") from None
        yield Archive(zip_file)


def _check_end_record(file: IO[bytes]) -> None:
    """ZipFile loads the whole directory that this record describes, so its size is looked at first."""
    file.seek(-_END_RECORD_BYTES, os.SEEK_END)
    record = file.read()
    if not record.startswith(b"PK\5\6"):
        raise Unverified("it is not a zip file, or is cut short, or has something added at its end")
    if int.from_bytes(record[12:16], "little") > MAX_DIRECTORY_BYTES:
        raise Unverified("the zip lists more files than a bundle may have")
