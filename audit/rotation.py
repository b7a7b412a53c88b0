"""Rotates the signing key. The old key is then trusted only for a list of what it had already signed."""

import logging
from collections.abc import Collection, Iterator

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from audit.enums import AuditKind
from audit.events import Signer, append_signed
from audit.log import merkle
from audit.log.checkpoints import Checkpoint
from audit.log.sealer import sign_log_with, stored_checkpoint
from audit.models import Leaf
from audit.retention import statement_digests
from audit.verifier.bundle import unlisted_export
from workflow.errors import Unverified
from workflow.machine.chain import INSTALLATION
from workflow.models import Event, Installation
from workflow.signing.keys import (
    TrustedKey,
    key_id,
    keyring,
    message_digest,
    public_pem,
    replace_signing_key,
    save_trusted_key,
)
from workflow.store.transaction import CONTENT_EXPORTED, installation_chain

logger = logging.getLogger("vidima.audit")


def rotate_key(signer: Signer) -> str:
    """Create a signing key and return its id. The old key signs a statement that names the new one."""
    new = Ed25519PrivateKey.generate()
    new_id = key_id(new.public_key())
    with installation_chain() as chain:
        old_id = keyring().key_id
        claims = {"was": old_id, "key": new_id, "public_key": public_pem(new.public_key())}
        append_signed(chain, AuditKind.KEY_ROTATED, "rotation", signer, **claims)
        _stop_signing_with([old_id])
        try:
            sign_log_with(new)
        except Unverified as fault:
            # A stolen key must be replaceable even if the log is damaged.
            logger.error("The log was not signed with the new key: %s.", fault)
        log_size = Leaf.objects.count()
        replace_signing_key(new)
    # Outside the lock, so that decisions are not blocked. Those signed with the old key can no longer commit.
    _retire(keyring().trusted.keys() - {new_id}, log_size)
    return new_id


def finish_rotations() -> None:
    """Retire the keys that release 0.1 replaced, or that an interrupted rotation left without their list."""
    keys = keyring()
    unlisted = {name for name, key in keys.trusted.items() if not key.is_retired} - {keys.key_id}
    rotations = Event.objects.filter(chain=INSTALLATION, kind=AuditKind.KEY_ROTATED).values_list("data", flat=True)
    if unlisted and (replaced := unlisted & {data["was"] for data in rotations}):
        with installation_chain():
            _stop_signing_with(replaced)
        _retire(replaced, Leaf.objects.count())


def _stop_signing_with(key_ids: Collection[str]) -> None:
    """Call with the installation's chain locked."""
    row = Installation.objects.get(id=INSTALLATION)
    row.retired_keys = " ".join(sorted({*row.retired_keys.split(), *key_ids}))
    row.save(update_fields=["retired_keys"])


def _retire(key_ids: Collection[str], log_size: int) -> None:
    for name, key in keyring().trusted.items():
        if name in key_ids and not key.is_retired:
            digests = [*statement_digests(Event.objects.all(), name), *_bundles(name), *_checkpoints(log_size)]
            save_trusted_key(TrustedKey.retired(key.public, digests))


def _bundles(signer: str) -> Iterator[bytes]:
    exports = Event.objects.filter(chain=INSTALLATION, kind__in=[CONTENT_EXPORTED, AuditKind.METADATA_EXPORTED])
    for kind, actor, data in exports.values_list("kind", "actor", "data").iterator():
        if data.get("key") == signer:
            yield bytes.fromhex(data["manifest"])
        elif data.get("page") == "bundle" and "key" not in data:
            yield message_digest(unlisted_export(data["thread"], actor, content=kind == CONTENT_EXPORTED))


def _checkpoints(log_size: int) -> Iterator[bytes]:
    """The digest of a checkpoint at every size of the log, since the signed sizes are not recorded."""
    origin = (stored_checkpoint() or "").partition("\n")[0]
    frontier = merkle.Frontier()
    yield message_digest(Checkpoint(origin, 0, frontier.root).text.encode())
    for leaf in (
        Leaf.objects.filter(index__lt=log_size).order_by("index").values_list("chain", "seq", "head").iterator()
    ):
        frontier.append(merkle.leaf_data(*leaf))
        yield message_digest(Checkpoint(origin, frontier.size, frontier.root).text.encode())
