"""The secret for start and send keys. With a wrong one every used key would look new, so each use checks it."""

from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.models import KeyCheck
from workflow.models.operations import check_value
from workflow.runtime.idempotency import Key
from workflow.signing.keys import HASHING_SECRET, hashing_secret, key_folder
from workflow.store.sql import select
from workflow.store.transaction import installation_chain

KEYS_FORGOTTEN = "keys.forgotten"


def checked_secret() -> bytes:
    secret = hashing_secret()
    if not select(KeyCheck, "value = %s", check_value(secret)):
        KeyCheck.objects.get_or_create(id=1, defaults={"value": check_value(secret)})
        refuse_wrong_secret()
    return secret


def key_from(text: str | None) -> Key | None:
    return None if text is None else Key(text, checked_secret())


def refuse_wrong_secret() -> None:
    if KeyCheck.objects.exclude(value=check_value(hashing_secret())).exists():
        raise Refused(
            f"{key_folder()} lacks the secret that this database's start and send keys were hashed with, so a repeat "
            f"cannot be recognised. Restore that folder, with its {HASHING_SECRET} if it had one. If it is lost for "
            "good, run `vidima key forget`."
        )


def forget_keys(*, by: Actor, has_new_key: bool) -> bool:
    """Continue with the secret that this machine has. If it is another, no key that was used will match again."""
    with installation_chain() as chain:
        is_another = bool(KeyCheck.objects.exclude(value=check_value(hashing_secret())).delete()[0])
        if not (is_another or has_new_key):
            raise Refused("This machine has the right secret, so nothing was forgotten.")
        checked_secret()
        chain.append(KEYS_FORGOTTEN, by, {})
    return is_another
