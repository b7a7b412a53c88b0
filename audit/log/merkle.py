"""The Merkle tree of RFC 9162. A proof is the hashes of certain spans of leaves, which the sizes alone determine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from uuid import UUID

HASH_BYTES = 32
EMPTY_ROOT = sha256().digest()

Span = tuple[int, int]  # the first leaf, and the one after the last


def leaf_data(chain: UUID, seq: int, head: str) -> bytes:
    return f"vidima leaf v1\n{chain}\n{seq}\n{head}\n".encode()


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def perfect_parts(span: Span) -> Iterator[Span]:
    """The complete subtrees that make up a span, largest first."""
    start, end = span
    while start < end:
        width = 1 << ((end - start).bit_length() - 1)
        yield start, start + width
        start += width


def root_of(parts: Sequence[bytes]) -> bytes:
    """The hash of a span, from those of its `perfect_parts`."""
    root = parts[-1] if parts else EMPTY_ROOT
    for left in reversed(parts[:-1]):
        root = node_hash(left, root)
    return root


@dataclass
class Frontier:
    """The hashes of a tree's `perfect_parts`, which are enough to append to it."""

    size: int = 0
    parts: list[bytes] = field(default_factory=list)

    def append(self, data: bytes) -> bytes:
        """Add a leaf. Returns the hashes of the subtrees that it completes, smallest first."""
        top = leaf_hash(data)
        completed = b""
        self.size += 1
        while len(self.parts) >= self.size.bit_count():
            top = node_hash(self.parts.pop(), top)
            completed += top
        self.parts.append(top)
        return completed

    @property
    def root(self) -> bytes:
        return root_of(self.parts)


def inclusion_spans(index: int, size: int) -> list[Span]:
    return [sibling for _, sibling in _descent(index, size)][::-1]


def consistency_spans(old_size: int, size: int) -> list[Span]:
    shared, siblings = _shared_subtree(old_size, size)
    # Where that subtree is the whole old tree, whoever checks the proof has its hash already.
    return [shared, *siblings] if shared[0] else siblings


def is_included(data: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> bool:
    if not _well_formed((index, size), (root, *proof)) or index >= size:
        return False
    spans = inclusion_spans(index, size)
    if len(proof) != len(spans):
        return False
    top = leaf_hash(data)
    for (start, _), sibling in zip(spans, proof, strict=True):
        top = node_hash(top, sibling) if start > index else node_hash(sibling, top)
    return top == root


def is_consistent(old_size: int, old_root: bytes, size: int, root: bytes, proof: Sequence[bytes]) -> bool:
    """Whether the old tree is the beginning of the new one."""
    if not _well_formed((old_size, size), (old_root, root, *proof)) or old_size > size:
        return False
    if (old_root == EMPTY_ROOT) != (old_size == 0) or (root == EMPTY_ROOT) != (size == 0):
        return False
    if len(proof) != len(consistency_spans(old_size, size)):
        return False
    if not old_size:
        return True  # the RFC defines no proof here: every tree begins with the empty one
    shared, spans = _shared_subtree(old_size, size)
    old, *siblings = proof if shared[0] else [old_root, *proof]
    new = old
    for (start, _), sibling in zip(spans, siblings, strict=True):
        if start >= old_size:
            new = node_hash(new, sibling)
        else:
            old, new = node_hash(sibling, old), node_hash(sibling, new)
    return (old, new) == (old_root, root)


def _well_formed(numbers: Sequence[int], hashes: Sequence[bytes]) -> bool:
    """A proof is read from JSON, in which a number may be `true` or `0.5`. The RFC's numbers have 64 bits."""
    whole = all(type(number) is int and 0 <= number < 2**64 for number in numbers)
    return whole and all(len(each) == HASH_BYTES for each in hashes)


def _descent(index: int, size: int) -> Iterator[tuple[Span, Span]]:
    """From the root down to a leaf: each subtree that holds it, with that subtree's sibling."""
    start, end = 0, size
    while end - start > 1:
        middle = start + (1 << ((end - start - 1).bit_length() - 1))
        left, right = (start, middle), (middle, end)
        (start, end), sibling = (left, right) if index < middle else (right, left)
        yield (start, end), sibling


def _shared_subtree(old_size: int, size: int) -> tuple[Span, list[Span]]:
    """The largest subtree that ends where the old tree did, and the siblings from there up to the root."""
    shared, siblings = (0, size), []
    for holder, sibling in _descent(old_size - 1, size):
        if not old_size or shared[1] == old_size:
            break
        shared = holder
        siblings.append(sibling)
    return shared, siblings[::-1]
