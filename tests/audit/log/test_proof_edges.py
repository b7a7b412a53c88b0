"""Proofs against the algorithms of RFC 9162, sections 2.1.3.2 and 2.1.4.2, for every claim about small trees."""

from itertools import product

import pytest

from audit.log import merkle
from audit.log.merkle import EMPTY_ROOT, is_consistent, is_included, leaf_hash, node_hash
from tests.audit.log.test_merkle import LEAVES, hashes, span_hash, spoiled

SIZES = range(10)
CLAIMS = range(-1, 11)
ROOTS = [span_hash(0, size) for size in SIZES]
OTHER = bytes(32)


def climb(position, last, proof):
    """The RFC's walk: each hash, and whether it stands on the left. None if the proof has the wrong length."""
    steps = []
    for sibling in proof:
        if last == 0:
            return None
        is_left = position % 2 == 1 or position == last
        steps.append((sibling, is_left))
        while is_left and position and position % 2 == 0:
            position, last = position >> 1, last >> 1
        position, last = position >> 1, last >> 1
    return steps if last == 0 else None


def included_by_rfc(data, index, size, proof, root):
    if not 0 <= index < size or (steps := climb(index, size - 1, proof)) is None:
        return False
    top = leaf_hash(data)
    for sibling, is_left in steps:
        top = node_hash(sibling, top) if is_left else node_hash(top, sibling)
    return top == root


def consistent_by_rfc(old_size, old_root, size, root, proof):
    if not proof:
        return False
    first, *rest = [old_root, *proof] if old_size.bit_count() == 1 else proof
    position, last = old_size - 1, size - 1
    while position % 2:
        position, last = position >> 1, last >> 1
    if (steps := climb(position, last, rest)) is None:
        return False
    old = new = first
    for sibling, is_left in steps:
        old, new = (node_hash(sibling, old), node_hash(sibling, new)) if is_left else (old, node_hash(new, sibling))
    return (old, new) == (old_root, root)


@pytest.mark.parametrize("size", SIZES[1:])
def test_inclusion_is_judged_as_the_rfc_judges_it(size):
    for index in range(size):
        right = hashes(merkle.inclusion_spans(index, size))
        assert included_by_rfc(LEAVES[index], index, size, right, ROOTS[size])
        for at, of, proof in product(CLAIMS, CLAIMS, [right, [], right[::-1], *spoiled(right)]):
            claim = (LEAVES[index], at, of, proof, ROOTS[size])
            assert is_included(*claim) == included_by_rfc(*claim), (index, at, of)


@pytest.mark.parametrize("size", SIZES[2:])
def test_consistency_is_judged_as_the_rfc_judges_it(size):
    for old in range(1, size):
        right = hashes(merkle.consistency_spans(old, size))
        assert consistent_by_rfc(old, ROOTS[old], size, ROOTS[size], right)
        for first, second, proof in product(CLAIMS, CLAIMS, [right, [], right[::-1], *spoiled(right)]):
            claim = (first, ROOTS[old], second, ROOTS[size], proof)
            assert is_consistent(*claim) == (0 < first < second and consistent_by_rfc(*claim)), (old, first, second)


@pytest.mark.parametrize("size", SIZES)
def test_a_tree_continues_itself_and_the_empty_tree_with_no_proof(size):
    root = ROOTS[size]
    for old in (0, size):
        assert is_consistent(old, ROOTS[old], size, root, [])
        assert not is_consistent(old, ROOTS[old], size, root, [root])
        assert not is_consistent(old, OTHER, size, root, [])
    assert not is_consistent(size, root, size, OTHER, [])


def test_the_empty_tree_has_one_root_and_no_other_tree_has_it():
    assert not is_consistent(0, EMPTY_ROOT, 0, OTHER, [])
    assert not is_consistent(0, OTHER, 0, OTHER, [])
    assert not is_consistent(0, EMPTY_ROOT, 3, EMPTY_ROOT, [])
    assert not is_consistent(3, EMPTY_ROOT, 3, EMPTY_ROOT, [])
    assert not is_included(b"", 0, 0, [], EMPTY_ROOT)


@pytest.mark.parametrize("one", [True, 1.0, 1.5, "1", None])
def test_a_number_must_be_a_whole_number(one):
    assert not is_included(LEAVES[1], one, 2, [ROOTS[1]], ROOTS[2])
    assert not is_included(LEAVES[0], 0, one, [], ROOTS[1])
    assert not is_consistent(one, ROOTS[1], 2, ROOTS[2], [leaf_hash(LEAVES[1])])
    assert not is_consistent(1, ROOTS[1], one, ROOTS[1], [])


@pytest.mark.parametrize("odd", [b"", bytes(31), bytes(33)])
def test_a_hash_of_another_length_is_refused_though_it_adds_up(odd):
    root = node_hash(ROOTS[1], odd)
    assert not is_included(LEAVES[0], 0, 2, [odd], root)
    assert not is_consistent(1, ROOTS[1], 2, root, [odd])
    assert not is_consistent(1, odd, 1, odd, [])
    assert not is_consistent(0, EMPTY_ROOT, 1, odd, [])
