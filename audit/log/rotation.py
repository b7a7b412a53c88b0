from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from audit.kinds import AuditKind
from audit.signed_events import Signer, append_signed
from workflow.engine.changing import installation_chain
from workflow.signing.keys import key_id, keyring, public_pem, replace_signing_key


def rotate_key(signer: Signer) -> str:
    """Make a new signing key and give its id. The old key's last act is to name the new one."""
    new = Ed25519PrivateKey.generate()
    new_id = key_id(new.public_key())
    with installation_chain() as chain:
        claims = {"was": keyring().key_id, "key": new_id, "public_key": public_pem(new.public_key())}
        append_signed(chain, AuditKind.KEY_ROTATED, "rotation", signer, **claims)
        replace_signing_key(new)
    return new_id
