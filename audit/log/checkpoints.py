"""Checkpoints in the C2SP format: a log's name, size and root, as a signed note."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from workflow.errors import Refused, Unverified
from workflow.signing.keys import Trusted, TrustedKey

SUFFIX = ".checkpoint"
MAX_NOTE_BYTES = 64 * 1024

_NOTE = re.compile(
    r"(?P<text>(?P<origin>[!-~]+)\n(?P<size>0|[1-9][0-9]{0,17})\n(?P<root>[A-Za-z0-9+/]{43}=)\n)"
    r"\n(?P<signatures>(?:— \S+ \S+\n)+)"
)


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> str:
        """The text that is signed."""
        return f"{self.origin}\n{self.size}\n{b64encode(self.root).decode()}\n"


def sign_checkpoint(checkpoint: Checkpoint, key: Ed25519PrivateKey) -> str:
    origin, text = checkpoint.origin, checkpoint.text
    signature = _key_hint(origin, key.public_key()) + key.sign(text.encode())
    return f"{text}\n— {origin} {b64encode(signature).decode()}\n"


def verified_checkpoint(note: str, trusted: Trusted, *, name: str = "the log's checkpoint") -> Checkpoint:
    """Parse a note and check its signature. Signatures by other parties, such as witnesses, are ignored."""
    parts = _parts(note, name)
    origin, text = parts["origin"], parts["text"].encode()
    keys = {_key_hint(origin, key.public): key for key in trusted.values()}
    fault = "has no valid signature by a trusted key"
    for _, signer, encoded in map(str.split, parts["signatures"].splitlines()):
        if signer == origin and (key := _signing_key(encoded, text, keys)):
            if key.is_trusted_for(text):
                return _checkpoint(parts)
            fault = "is signed with a retired key, and shows no state that the log had before that was retired"
    raise Unverified(f"{name} {fault}")


def unverified_checkpoint(note: str) -> Checkpoint:
    return _checkpoint(_parts(note, "the log's checkpoint"))


def _checkpoint(parts: re.Match[str]) -> Checkpoint:
    return Checkpoint(parts["origin"], int(parts["size"]), b64decode(parts["root"]))


def _parts(note: str, name: str) -> re.Match[str]:
    if (parts := _NOTE.fullmatch(note)) is None:
        raise Unverified(f"{name} is not in the form of a checkpoint")
    return parts


def read_checkpoint(path: Path, trusted: Trusted) -> Checkpoint:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            note = file.read(MAX_NOTE_BYTES)
    except OSError as error:
        raise Refused(f"Cannot read {path}: {error.strerror}.") from error
    # Mail and editors add and drop blank lines at the ends.
    return verified_checkpoint(note.strip() + "\n", trusted, name=str(path))


def checkpoint_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield from path.glob(f"*{SUFFIX}") if path.is_dir() else [path]


def _signing_key(encoded: str, text: bytes, keys_by_hint: dict[bytes, TrustedKey]) -> TrustedKey | None:
    """None if the signature is malformed, invalid, or by an unknown key."""
    try:
        signature = b64decode(encoded, validate=True)
        if key := keys_by_hint.get(signature[:4]):
            key.public.verify(signature[4:], text)
    except (InvalidSignature, ValueError):
        return None
    return key


def _key_hint(origin: str, key: Ed25519PublicKey) -> bytes:
    return sha256(origin.encode() + b"\n\1" + key.public_bytes_raw()).digest()[:4]
