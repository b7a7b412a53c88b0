"""Roots and proofs from the stored tree, each in one query."""

from collections.abc import Sequence

from audit.log import merkle
from audit.log.checkpoints import Checkpoint
from audit.log.merkle import HASH_BYTES, Frontier, Span
from audit.models import Leaf, Log
from workflow.errors import Unverified


def newest_note() -> str | None:
    return Log.objects.filter(id=Log.ID).values_list("note", flat=True).first()


def frontier(size: int) -> Frontier:
    return Frontier(size, _hashes(list(merkle.perfect_parts((0, size)))))


def inclusion_proof(index: int, size: int) -> list[bytes]:
    return _hashes(merkle.inclusion_spans(index, size))


def consistency_proof(kept: Checkpoint, newest: Checkpoint, *, name: str) -> list[bytes]:
    """Proof that the log has only grown since a kept checkpoint. Raises `Unverified` where there can be none."""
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
