"""The installation's Ed25519 key, and the public keys that it trusts. Both come from files, never from the database."""

import contextlib
import hmac
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from workflow.config import config
from workflow.errors import Refused
from workflow.signing.canonical import sha256
from workflow.whole_files import write_whole

SIGNING_KEY = "signing.pem"
TRUSTED_KEYS = "*.pub.pem"
HASHING_SECRET = "hashing.secret"
MAX_KEY_FILE_BYTES = 1024 * 1024
_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----[^-]*-----END PUBLIC KEY-----")

Trusted = Mapping[str, Ed25519PublicKey]  # by key id


def key_id(key: Ed25519PublicKey) -> str:
    return sha256(key.public_bytes_raw())


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _load_public_key(pem: bytes) -> Ed25519PublicKey:
    key = serialization.load_pem_public_key(pem)
    if not isinstance(key, Ed25519PublicKey):
        raise ValueError("not an Ed25519 public key")
    return key


def read_public_keys(paths: Iterable[Path]) -> Trusted:
    """Each file holds one or more public keys, as PEM."""
    keys: list[Ed25519PublicKey] = []
    for path in paths:
        try:
            with path.open("rb") as file:
                text = file.read(MAX_KEY_FILE_BYTES)
            keys += map(_load_public_key, _PEM_BLOCK.findall(text) or [text])
        except OSError as error:
            raise Refused(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, UnsupportedAlgorithm):
            raise Refused(
                f"{path} does not hold Ed25519 public keys as PEM, such as `vidima key show` prints."
            ) from None
    return {key_id(key): key for key in keys}


class Keyring:
    def __init__(self, private: Ed25519PrivateKey, retired: Iterable[Ed25519PublicKey] = ()) -> None:
        self.private = private
        self.key_id = key_id(private.public_key())
        self.trusted = {key_id(key): key for key in (*retired, private.public_key())}

    def public_pem(self) -> str:
        return public_pem(self.private.public_key())


def key_folder() -> Path:
    return config().home / "keys"


def keyring() -> Keyring:
    """Read afresh each time, so that a running process follows a rotation."""
    path = key_folder() / SIGNING_KEY
    try:
        private = serialization.load_pem_private_key(path.read_bytes(), password=None)
        retired = [_load_public_key(file.read_bytes()) for file in key_folder().glob(TRUSTED_KEYS)]
    except FileNotFoundError:
        raise Refused(f"There is no signing key at {path}. Restore it, or let `vidima up` make one.") from None
    except (OSError, TypeError, ValueError) as error:
        raise Refused(f"The keys in {key_folder()} cannot be read: {error}") from None
    if not isinstance(private, Ed25519PrivateKey):
        raise Refused(f"{path} is not an Ed25519 key.")
    return Keyring(private, retired)


def hashing_secret() -> bytes:
    """What start and send keys are hashed with. It never changes.

    It is derived from the first signing key, so every machine and every backup that has that key has it too. A
    rotation saves it in a file of its own.
    """
    derived = hmac.digest(keyring().private.private_bytes_raw(), b"vidima-hashing-secret-1", "sha256")
    path = key_folder() / HASHING_SECRET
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
        # A link appears whole or not at all, and never replaces the key of a process that won the race.
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, folder / SIGNING_KEY)


def replace_signing_key(new: Ed25519PrivateKey) -> None:
    """The old key stays trusted, by its public half. Its private half is gone."""
    write_whole(key_folder() / HASHING_SECRET, f"{hashing_secret().hex()}\n".encode())
    for key in (keyring().private.public_key(), new.public_key()):
        write_whole(key_folder() / TRUSTED_KEYS.replace("*", key_id(key)[:16]), public_pem(key).encode())
    write_whole(key_folder() / SIGNING_KEY, private_pem(new))
