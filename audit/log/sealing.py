"""Turning the marks that commits leave into leaves: one for each chain in each batch, and then a checkpoint."""

import secrets
from uuid import UUID

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.db import connection, transaction
from django.db.models import OuterRef, QuerySet, Subquery

from audit.log import merkle, tree
from audit.log.checkpoints import Checkpoint, sign_checkpoint, verified_checkpoint
from audit.models import Leaf, Log
from workflow.engine import clock
from workflow.errors import Unverified
from workflow.models import Event, Unsealed
from workflow.signing.keys import keyring

MARKS_PER_BATCH = 2_000


def seal(chain: UUID | None = None) -> None:
    """Seal what has been committed, in one chain or in all. Safe to call from several processes at once."""
    marks = Unsealed.objects.filter(chain=chain) if chain else Unsealed.objects.all()
    # Looking first keeps an idle sealer from taking any lock.
    while marks.exists() and _seal_batch(marks) == MARKS_PER_BATCH:
        pass


def sealed_note() -> str:
    """A checkpoint over everything committed so far."""
    seal()
    with transaction.atomic():
        return _locked_log().note


def sign_log_with(key: Ed25519PrivateKey) -> None:
    """Sign the newest checkpoint again. The log stays locked until the caller's transaction ends."""
    log = _locked_log()
    log.note = sign_checkpoint(verified_checkpoint(log.note, keyring().trusted), key)
    log.save(update_fields=["note"])


def _seal_batch(marks: QuerySet[Unsealed]) -> int:
    with transaction.atomic():
        log = _locked_log()
        # Read under the lock, so that what another sealer took is gone, and a key rotated meanwhile is known.
        keys = keyring()
        checkpoint = verified_checkpoint(log.note, keys.trusted)
        frontier = tree.frontier(checkpoint.size)
        if frontier.root != checkpoint.root:
            # Signing over it would make the change look sealed.
            raise Unverified("the log's leaves do not match its checkpoint, so nothing more is sealed")

        head = Subquery(Event.objects.filter(chain=OuterRef("chain"), seq=OuterRef("seq")).values("hash"))
        # A mark whose event is gone stays, for `vidima verify` to find.
        marked = marks.annotate(head=head).filter(head__isnull=False).order_by("chain", "seq")
        batch = list(marked.values_list("chain", "seq", "head")[:MARKS_PER_BATCH])
        newest = {mark[0]: mark for mark in batch}.values()
        leaves = [_append(frontier, *mark) for mark in newest]
        Leaf.objects.bulk_create(leaves)
        _clear_marks(leaves)
        log.note = sign_checkpoint(Checkpoint(checkpoint.origin, frontier.size, frontier.root), keys.private)
        log.sealed_at = clock.now()
        log.save(update_fields=["note", "sealed_at"])
    return len(batch)


def _locked_log() -> Log:
    def first_note() -> str:
        if Leaf.objects.exists() and not Log.objects.exists():
            raise Unverified("the log has leaves but no checkpoint, so nothing more is sealed")
        return sign_checkpoint(Checkpoint(f"vidima/{secrets.token_hex(16)}", 0, merkle.EMPTY_ROOT), keyring().private)

    first = {"note": first_note, "sealed_at": clock.now}
    return Log.objects.select_for_update().get_or_create(id=Log.ID, defaults=first)[0]


def _append(frontier: merkle.Frontier, chain: UUID, seq: int, head: str) -> Leaf:
    index = frontier.size
    subtrees = frontier.append(merkle.leaf_data(chain, seq, head))
    return Leaf(index=index, chain=chain, seq=seq, head=head, subtrees=subtrees)


def _clear_marks(leaves: list[Leaf]) -> None:
    as_stored = Unsealed._meta.get_field("chain").get_db_prep_value
    with connection.cursor() as cursor:
        cursor.executemany(
            f"DELETE FROM {Unsealed._meta.db_table} WHERE chain = %s AND seq <= %s",
            [(as_stored(leaf.chain, connection), leaf.seq) for leaf in leaves],
        )
