"""Writes the sealed log: appends leaves, builds proofs and publishes checkpoints."""

import secrets
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any
from uuid import UUID

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from django.db import connection, transaction
from django.db.models import Exists, F, OuterRef, QuerySet, Subquery

from audit.log import merkle
from audit.log.checkpoints import SUFFIX, Checkpoint, sign_checkpoint, unverified_checkpoint, verified_checkpoint
from audit.log.merkle import HASH_BYTES, Frontier, Span
from audit.models import Leaf, Log
from workflow.config import config
from workflow.errors import Refused, Unverified
from workflow.files import write_atomically
from workflow.machine.enums import Phase
from workflow.models import Branch, Event, Thread, Unsealed
from workflow.signing.keys import (
    keyring,
)
from workflow.store import clock
from workflow.teams import unscoped

TIMEOUT_SECONDS = 30
MARKS_PER_BATCH = 2_000


@unscoped()
def seal(chain: UUID | None = None) -> None:
    """Add a leaf for each chain with unsealed events, and sign a checkpoint. Safe to run in several processes."""
    # A commit that leaves a branch running writes no mark. Those threads come first: if one stops running meanwhile,
    # it has left a mark by the time that the marks are read.
    running = _running_heads().filter(id=chain) if chain else _running_heads()
    marks = Unsealed.objects.filter(chain=chain) if chain else Unsealed.objects.all()
    # Check first, so that an idle sealer takes no lock.
    if marks.values("chain").union(running.values("id"), all=True).exists():
        while _seal_batch(running, marks) == MARKS_PER_BATCH:
            running = running.none()


def unsealed_chains() -> int:
    return Unsealed.objects.values("chain").union(_running_heads().values("id")).count()


def _running_heads() -> QuerySet[Thread]:
    # Name `due_at`, so that the index of branches serves the query.
    running = Branch.objects.filter(phase=Phase.RUNNING, due_at__isnull=False)
    sealed = Leaf.objects.filter(chain=OuterRef("id"), seq__gte=OuterRef("seq"))
    return Thread.objects.filter(~Exists(sealed), id__in=running.values("thread_id"))


def current_checkpoint() -> str:
    """Seal every committed event, and return the signed checkpoint."""
    seal()
    with transaction.atomic():
        return _locked_log().note


def sign_log_with(key: Ed25519PrivateKey) -> None:
    """Sign the newest checkpoint again. The log stays locked until the caller's transaction ends."""
    log = _locked_log()
    log.note = sign_checkpoint(verified_checkpoint(log.note, keyring().trusted), key)
    log.save(update_fields=["note"])


@transaction.atomic
def adopt_log() -> None:
    """Sign the newest checkpoint with the key that replaces a lost one, which can no longer vouch for it."""
    if log := Log.objects.select_for_update().filter(id=Log.ID).first():
        log.note = sign_checkpoint(unverified_checkpoint(log.note), keyring().private)
        log.save(update_fields=["note"])


def _seal_batch(running: QuerySet[Thread], marks: QuerySet[Unsealed]) -> int:
    with transaction.atomic():
        log = _locked_log()
        # Read under the lock, to see another sealer's batch and a key that was just rotated.
        keys = keyring()
        checkpoint = verified_checkpoint(log.note, keys.trusted)
        frontier = frontier_at(checkpoint.size)
        if frontier.root != checkpoint.root:
            # A new checkpoint would make the tampered leaves look valid.
            raise Unverified("the log's leaves do not match its checkpoint, so nothing more is sealed")

        heads = list(_with_hashes(running.annotate(chain=F("id"))).values_list("chain", "seq", "hash"))
        # Keep a mark whose event is missing, so that `vidima verify` reports it.
        sealed = Exists(Leaf.objects.filter(chain=OuterRef("chain"), seq__gte=OuterRef("seq")))
        marked = _with_hashes(marks).annotate(sealed=sealed).order_by("chain", "seq")
        batch = list(marked.values_list("chain", "seq", "hash", "sealed")[:MARKS_PER_BATCH])
        _clear_marks({chain: seq for chain, seq, _, _ in batch})
        heads += [(chain, seq, head) for chain, seq, head, is_sealed in batch if not is_sealed]
        newest = {head[0]: head for head in sorted(heads)}.values()
        Leaf.objects.bulk_create([_append(frontier, *head) for head in newest])
        log.note = sign_checkpoint(Checkpoint(checkpoint.origin, frontier.size, frontier.root), keys.private)
        log.sealed_at = clock.now()
        log.save(update_fields=["note", "sealed_at"])
    return len(batch)


def _with_hashes(positions: QuerySet[Any]) -> QuerySet[Any]:
    event = Event.objects.filter(chain=OuterRef("chain"), seq=OuterRef("seq"))
    found: QuerySet[Any] = positions.annotate(hash=Subquery(event.values("hash"))).filter(hash__isnull=False)
    return found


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


def _clear_marks(up_to: dict[UUID, int]) -> None:
    as_stored = Unsealed._meta.get_field("chain").get_db_prep_value
    with connection.cursor() as cursor:
        cursor.executemany(
            f"DELETE FROM {Unsealed._meta.db_table} WHERE chain = %s AND seq <= %s",
            [(as_stored(chain, connection), seq) for chain, seq in up_to.items()],
        )


def stored_checkpoint() -> str | None:
    return Log.objects.filter(id=Log.ID).values_list("note", flat=True).first()


def frontier_at(size: int) -> Frontier:
    return Frontier(size, _hashes(list(merkle.perfect_parts((0, size)))))


def inclusion_proof(index: int, size: int) -> list[bytes]:
    return _hashes(merkle.inclusion_spans(index, size))


def consistency_proof(kept: Checkpoint, newest: Checkpoint, *, name: str) -> list[bytes]:
    """Prove that the log extends a saved checkpoint. Raises `Unverified` if it does not."""
    if kept.origin != newest.origin:
        raise Unverified(
            f"{name} is of the log {kept.origin}, and this is {newest.origin}: it is another, or a new one"
        )
    if kept.size > newest.size:
        raise Unverified(f"the log was rolled back: it has {newest.size:,} leaves, and had {kept.size:,} in {name}")
    proof = _hashes(merkle.consistency_spans(kept.size, newest.size))
    if not merkle.is_consistent(kept.size, kept.root, newest.size, newest.root, proof):
        raise Unverified(f"the log was rewritten: its first {kept.size:,} leaves are not those of {name}")
    return proof


def _hashes(spans: Sequence[Span]) -> list[bytes]:
    parts = [list(merkle.perfect_parts(span)) for span in spans]
    wanted = {end - 1 for each in parts for _, end in each}
    leaves = Leaf.objects.in_bulk(wanted)
    if missing := wanted - leaves.keys():
        raise Unverified(f"leaf {min(missing)} of the log is missing")
    return [merkle.root_of([_subtree(leaves[end - 1], end - start) for start, end in each]) for each in parts]


def _subtree(last: Leaf, width: int) -> bytes:
    hashes = merkle.leaf_hash(merkle.leaf_data(last.chain, last.seq, last.head)) + last.subtrees
    return hashes[(width.bit_length() - 1) * HASH_BYTES :][:HASH_BYTES]


def checkpoint_folder() -> Path | None:
    place = config().checkpoints
    return Path(place).expanduser() if place and "://" not in place else None


def publish() -> None:
    """Send the newest checkpoint to the folder or URL in VIDIMA_CHECKPOINTS, unless it was sent. Idempotent."""
    place = config().checkpoints
    if not place or not (log := Log.objects.filter(id=Log.ID).first()):
        return
    checkpoint = verified_checkpoint(log.note, keyring().trusted)
    if checkpoint.size == log.published_size:
        return
    try:
        if folder := checkpoint_folder():
            folder.mkdir(parents=True, exist_ok=True)
            # The name includes the root, so a log that was rolled back cannot overwrite an earlier checkpoint.
            path = folder / f"{checkpoint.size:012}-{checkpoint.root.hex()[:16]}{SUFFIX}"
            write_atomically(path, log.note.encode())
            path.chmod(0o644)
        else:
            _post(place, log.note)
    except (OSError, HTTPException, ValueError) as error:
        # Omit the message, which may quote the token or a secret in the URL.
        why = getattr(error, "strerror", None) or getattr(error, "reason", type(error).__name__)
        raise Refused(f"The checkpoint could not be sent to VIDIMA_CHECKPOINTS: {why}.") from None
    Log.objects.filter(id=Log.ID).update(published_size=checkpoint.size, published_at=clock.now())


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A followed redirect would drop the checkpoint, keep the token, and look like success."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _post(url: str, note: str) -> None:
    if not url.startswith(("http://", "https://")):
        raise Refused("VIDIMA_CHECKPOINTS must be a folder, or a URL that starts with https:// or http://.")
    headers = {"Content-Type": "text/plain; charset=utf-8"}
    if token := config().checkpoints_token:
        headers["Authorization"] = f"Bearer {token.get_secret_value().strip()}"
    request = urllib.request.Request(url, note.encode(), headers)
    urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
