"""The stored log against its own checkpoint, and against those kept elsewhere."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from audit.log import merkle, tree
from audit.log.checkpoints import checkpoint_files, read_checkpoint, verified_checkpoint
from audit.models import Leaf
from audit.snapshot import snapshot
from audit.verifier.naming import within
from workflow.errors import Unverified
from workflow.signing.keys import Trusted, keyring

LEAVES_PER_QUERY = 2_000


def check_log(kept: Iterable[Path], counts: Counter[str], keys: Trusted | None) -> None:
    with snapshot():
        note = tree.newest_note()
        last = Leaf.objects.order_by("index").values_list("index", flat=True).last()
    if note is not None:
        checkpoint = verified_checkpoint(note, keys or keyring().trusted)
        if (last is not None and last >= checkpoint.size) or Leaf.objects.filter(index__lt=0).exists():
            raise Unverified(f"the log has a leaf outside the {checkpoint.size:,} that its checkpoint signs")
        with within("the log"):
            if _rebuilt_root(checkpoint.size) != checkpoint.root:
                raise Unverified("its leaves do not add up to the root that its checkpoint signs")
        counts["leaves"] = checkpoint.size
    elif last is not None:
        raise Unverified("the log's checkpoint is missing")

    for path in checkpoint_files(kept):
        _check_kept(path, keys or keyring().trusted)
        counts["checkpoints"] += 1


def _rebuilt_root(size: int) -> bytes:
    frontier = merkle.Frontier()
    for start in range(0, size, LEAVES_PER_QUERY):
        leaves = Leaf.objects.filter(index__gte=start, index__lt=min(start + LEAVES_PER_QUERY, size)).order_by("index")
        for index, chain, seq, head, subtrees in leaves.values_list("index", "chain", "seq", "head", "subtrees"):
            if index != frontier.size:
                break
            if frontier.append(merkle.leaf_data(chain, seq, head)) != subtrees:
                raise Unverified(f"leaf {index}, or the one before it, was changed")
        if frontier.size < min(start + LEAVES_PER_QUERY, size):
            raise Unverified(f"leaf {frontier.size} is missing")
    return frontier.root


def _check_kept(path: Path, trusted: Trusted) -> None:
    # In this order, since one that was published a moment ago may be newer than the log as first read.
    kept = read_checkpoint(path, trusted)
    note = tree.newest_note()
    if note is None:
        raise Unverified(f"the log was rolled back: it is empty, and had {kept.size:,} leaves in {path}")
    tree.consistency_proof(kept, verified_checkpoint(note, trusted), name=str(path))
