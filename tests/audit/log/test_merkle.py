"""The tree against pymerkle, and against proofs and a signed note made by Go's golang.org/x/mod/sumdb."""

import json
from base64 import b64decode
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pymerkle import InmemoryTree

from audit.log import merkle
from audit.log.checkpoints import Checkpoint, sign_checkpoint, verified_checkpoint
from workflow.errors import Unverified
from workflow.signing.keys import Keyring

GO = json.loads(Path(__file__).with_name("sumdb_vectors.json").read_text())
LEAVES = [b"leaf %d" % index for index in range(40)]


def span_hash(start, end):
    frontier = merkle.Frontier()
    for data in LEAVES[start:end]:
        frontier.append(data)
    return frontier.root


def hashes(spans):
    return [span_hash(*span) for span in spans]


def spoiled(proof):
    """Each way of getting one hash of a proof wrong."""
    for index in range(len(proof)):
        yield [*proof[:index], bytes(32), *proof[index + 1 :]]
        yield [*proof[:index], *proof[index + 1 :]]
    yield [*proof, bytes(32)]


def test_roots_and_inclusion_proofs_are_those_of_pymerkle():
    theirs = InmemoryTree(algorithm="sha256")
    for size, data in enumerate(LEAVES, 1):
        theirs.append_entry(data)
        root = span_hash(0, size)
        assert root == theirs.get_root()
        for index in range(size):
            proof = hashes(merkle.inclusion_spans(index, size))
            # pymerkle's path also holds the leaf's own hash.
            own = merkle.leaf_hash(LEAVES[index])
            assert proof == [each for each in theirs.prove_inclusion(index + 1, size).path if each != own]
            assert merkle.is_included(LEAVES[index], index, size, proof, root)


def test_consistency_proofs_are_those_of_go():
    assert len(GO["consistency"]) > 30
    for case in GO["consistency"]:
        old, size, proof = case["old"], case["size"], [b64decode(each) for each in case["proof"]]
        assert hashes(merkle.consistency_spans(old, size)) == proof
        assert merkle.is_consistent(old, span_hash(0, old), size, span_hash(0, size), proof)


@pytest.mark.parametrize("size", [1, 2, 7, 8, 13])
def test_a_wrong_proof_is_refused(size):
    root = span_hash(0, size)
    for index in range(size):
        proof = hashes(merkle.inclusion_spans(index, size))
        assert not any(merkle.is_included(LEAVES[index], index, size, wrong, root) for wrong in spoiled(proof))
        assert not merkle.is_included(b"another", index, size, proof, root)
        assert not any(merkle.is_included(LEAVES[index], at, size, proof, root) for at in {-1, index + 1, size})
    for old in range(size + 1):
        proof, old_root = hashes(merkle.consistency_spans(old, size)), span_hash(0, old)
        assert merkle.is_consistent(old, old_root, size, root, proof)
        assert not any(merkle.is_consistent(old, old_root, size, root, wrong) for wrong in spoiled(proof))
        assert not merkle.is_consistent(old, bytes(32), size, root, proof)
    assert not merkle.is_consistent(size + 1, root, size, root, [])


def test_a_checkpoint_is_the_note_that_go_signs():
    keys = Keyring(Ed25519PrivateKey.from_private_bytes(b64decode(GO["seed"])))
    checkpoint = Checkpoint("vidima/example", 13, span_hash(0, 13))
    assert sign_checkpoint(checkpoint, keys.private) == GO["note"]
    assert verified_checkpoint(GO["note"] + "— a.witness AAAAAAAA\n", keys.trusted) == checkpoint
    with pytest.raises(Unverified, match="no valid signature"):
        verified_checkpoint(GO["note"].replace("\n13\n", "\n12\n"), keys.trusted)
    with pytest.raises(Unverified, match="no valid signature"):
        verified_checkpoint(GO["note"], Keyring(Ed25519PrivateKey.generate()).trusted)
