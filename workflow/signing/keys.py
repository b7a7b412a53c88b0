"""The installation's Ed25519 key, and the public keys that it trusts. Both come from files, never from the database."""

import contextlib
import hashlib
import hmac
import os
import re
import tempfile
from base64 import b64decode, encodebytes
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Self

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from workflow.config import config
from workflow.errors import Refused
from workflow.files import write_atomically
from workflow.signing.canonical import sha256

SIGNING_KEY = "signing.pem"
TRUSTED_KEYS = "*.pub.pem"
RESTORE_KEYS = (
    "Check VIDIMA_HOME, or restore the folder that signed this history. If it is gone, run `vidima key forget`."
)
HASHING_SECRET = "hashing.secret"
MAX_KEY_FILE_BYTES = 1024**3
DIGEST_BYTES = 16
_KEY_BLOCK = re.compile(
    rb"(?P<pem>-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----)"
    rb"(?:\s*-----BEGIN VIDIMA RETIRED KEY-----(?P<signed>[^-]*)-----END VIDIMA RETIRED KEY-----)?"
)
_RETIRED = "VIDIMA RETIRED KEY"


def message_digest(message: bytes) -> bytes:
    """The digest of a message, as it appears in a retired key's list."""
    return hashlib.sha256(message).digest()[:DIGEST_BYTES]


@dataclass(frozen=True)
class TrustedKey:
    """A retired key is trusted for a list of messages. A cut-off date is not enough: a key's holder can backdate."""

    public: Ed25519PublicKey
    signed: bytes | None = None  # of a retired key: the digests of those messages, sorted and joined

    @classmethod
    def retired(cls, public: Ed25519PublicKey, digests: Iterable[bytes]) -> Self:
        return cls(public, b"".join(sorted(set(digests))))

    @property
    def is_retired(self) -> bool:
        return self.signed is not None

    def is_trusted_for(self, message: bytes) -> bool:
        if (signed := self.signed) is None:
            return True
        digest = message_digest(message)
        starts = range(0, len(signed), DIGEST_BYTES)
        index = bisect_left(starts, digest, key=lambda start: signed[start : start + DIGEST_BYTES])
        return signed.startswith(digest, index * DIGEST_BYTES)

    def pem(self) -> str:
        if self.signed is None:
            return public_pem(self.public)
        digests = encodebytes(self.signed).decode()
        return f"{public_pem(self.public)}-----BEGIN {_RETIRED}-----\n{digests}-----END {_RETIRED}-----\n"


Trusted = Mapping[str, TrustedKey]  # by key id


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw())


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _load_public_key(pem: bytes) -> Ed25519PublicKey:
    key = serialization.load_pem_public_key(pem)
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("not an Ed25519 public key")
    return key


def _read_keys(path: Path) -> list[TrustedKey]:
    stat = path.stat()
    return _parse_keys(path, (stat.st_ino, stat.st_size, stat.st_ctime_ns))


@lru_cache(maxsize=64)
def _parse_keys(path: Path, version: object) -> list[TrustedKey]:
    """Cached, since a retired key's list can be megabytes long."""
    with path.open("rb") as file:
        text = file.read(MAX_KEY_FILE_BYTES)
    keys = [
        TrustedKey(_load_public_key(block["pem"]), None if block["signed"] is None else b64decode(block["signed"]))
        for block in _KEY_BLOCK.finditer(text)
    ]
    # A list that was cut short or moved must not leave its key trusted for everything.
    if not keys or text.count(_RETIRED.encode()) != 2 * sum(key.is_retired for key in keys):
        raise ValueError(f"{path.name} holds no key, or a damaged one")
    return keys


def _by_id(keys: Iterable[TrustedKey]) -> Trusted:
    """A key that is given twice is retired if either copy says so."""
    return {key_id(key.public): key for key in sorted(keys, key=lambda key: key.is_retired)}


def read_public_keys(paths: Iterable[Path]) -> Trusted:
    """Each file holds one or more public keys, as PEM."""
    keys: list[TrustedKey] = []
    for path in paths:
        try:
            keys += _read_keys(path)
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, UnsupportedAlgorithm):
            raise Refused(
                f"{path} does not hold Ed25519 public keys as PEM, such as `vidima key show` prints."
            ) from None
    return _by_id(keys)


class Keyring:
    def __init__(self, private: Ed25519PrivateKey, earlier: Iterable[TrustedKey] = ()) -> None:
        self.private = private
        self.key_id = key_id(private.public_key())
        self.trusted = _by_id([*earlier, TrustedKey(private.public_key())])

    def public_pem(self) -> str:
        return public_pem(self.private.public_key())

    def published_pem(self) -> str:
        """The public key, followed by the earlier keys."""
        earlier = [key.pem() for name, key in sorted(self.trusted.items()) if name != self.key_id]
        return "".join([self.public_pem(), *earlier])


def key_folder() -> Path:
    return config().home / "keys"


def keyring() -> Keyring:
    """Read again on each call, so that a running process follows a rotation."""
    path = key_folder() / SIGNING_KEY
    try:
        private = serialization.load_pem_private_key(path.read_bytes(), password=None)
        earlier = [key for file in key_folder().glob(TRUSTED_KEYS) for key in _read_keys(file)]
    except FileNotFoundError:
        raise Refused(f"There is no signing key at {path}. {RESTORE_KEYS}") from None
    except (OSError, TypeError, ValueError) as error:
        raise Refused(f"The keys in {key_folder()} cannot be read: {error}") from None
    if not isinstance(private, Ed25519PrivateKey):
        raise Refused(f"{path} is not an Ed25519 key.")
    return Keyring(private, earlier)


def hashing_secret() -> bytes:
    """The secret that idempotency keys are hashed with. It never changes.

    It is derived from the first signing key, so every machine and every backup that has that key has it too. A
    rotation saves it in a file of its own.
    """
    return secret_in(key_folder(), keyring().private)


def secret_in(folder: Path, signing_key: Ed25519PrivateKey) -> bytes:
    derived = hmac.digest(signing_key.private_bytes_raw(), b"vidima-hashing-secret-1", "sha256")
    path = folder / HASHING_SECRET
    try:
        return bytes.fromhex(path.read_text()) if path.exists() else derived
    except (OSError, ValueError) as error:
        raise Refused(f"{path} cannot be read: {error}") from None


def keyed_hash(secret: bytes, text: str) -> str:
    return hmac.digest(secret, text.encode(), "sha256").hex()


def private_pem(key: Ed25519PrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def ensure_keys() -> None:
    """Make the signing key unless there is one."""
    folder = key_folder()
    if (folder / SIGNING_KEY).exists():
        return
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as draft:
        draft.write(private_pem(Ed25519PrivateKey.generate()))
        draft.flush()
        os.fsync(draft.fileno())
        # Linking is atomic, and never replaces the key of a process that won the race.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, folder / SIGNING_KEY)


def replace_signing_key(new: Ed25519PrivateKey) -> None:
    """The old public key stays trusted. The old private key is deleted."""
    write_atomically(key_folder() / HASHING_SECRET, f"{hashing_secret().hex()}\n".encode())
    keys = keyring()
    save_trusted_key(keys.trusted[keys.key_id])
    write_atomically(key_folder() / SIGNING_KEY, private_pem(new))


def save_trusted_key(key: TrustedKey) -> None:
    write_atomically(key_folder() / TRUSTED_KEYS.replace("*", key_id(key.public)[:16]), key.pem().encode())
