"""The state that a job sees. A field is folded when it is first read, from the patches that its value needs.

The graph says which nodes write a field. Their patches are read newest first, back to one that replaces the value, or
to a point at which the value is known: from this process's cache, or else from a snapshot. The patch of each move
is read among them.
"""

import heapq
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice, takewhile
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from workflow.coroutines import off_loop
from workflow.definition.graph import PATCH, START, Change, Graph, Verb
from workflow.definition.stored_json import Json
from workflow.errors import Unverified
from workflow.machine.patches import (
    INPUTS,
    Fold,
    Move,
    PatchRef,
    current_inputs,
    extend,
    is_seen,
    order,
    path_of,
    precedes,
    unpack,
)
from workflow.runtime.store import Store

FIRST_PAGE, MAX_PAGE = 8, 512  # steps in one query
MAX_BLOBS_PER_QUERY = 64
# Less than this is read again, and not cached.
CACHE_FROM_BYTES = 32 * 1024
CACHE_FROM_PATCHES = 8
SNAPSHOT_FROM_PATCHES = 16


class _Parsed(NamedTuple):
    changes: list[Change]
    size: int


class _Write(NamedTuple):
    change: Change
    place: str
    step: int

    @property
    def replaces(self) -> bool:
        return self.change.verb not in (Verb.APPEND, Verb.ADD)


class _Folded(NamedTuple):
    """A field as the root branch saw it after `last`. Values are shared, and never changed in place."""

    last: PatchRef
    value: dict[str, Json]  # empty if the field was not set
    writers: list[int]
    size: int
    from_snapshot: bool


class VisitState(Mapping[str, Json]):
    """The stored values that the visit at `place` is given, and what its branch has written since."""

    def __init__(
        self,
        store: Store,
        graph: Graph,
        input_ref: str,
        place: str,
        *,
        moves: Sequence[Move] = (),
        use_snapshots: bool = False,
    ) -> None:
        self.path = path_of(place)
        self.use_snapshots, self.used_snapshot = use_snapshots, False
        self.fault: Unverified | None = None  # kept here, because a node's code may catch it
        self._store, self._graph, self._place = store, graph, place
        self._inputs = PatchRef(INPUTS, 0, "", input_ref)
        self.moves = moves
        self._former_writers = frozenset(node for move in moves for node in move.former_writers)
        self._fold = Fold(self.path)
        self._loaded: set[str] = set()
        self._pending: defaultdict[str, list[_Write]] = defaultdict(list)  # additions to fields not yet loaded
        self._parsed_inputs: _Parsed | None = None
        self._visits: list[PatchRef] | None = None
        self._lock = threading.Lock()  # a node may read from several threads

    def __getitem__(self, field: str) -> Json:
        self._require(field)
        return self._fold.values[field]

    def __contains__(self, field: Any) -> bool:
        self._require(field)
        return field in self._fold.values

    def __iter__(self) -> Iterator[str]:
        return (field for field in self._graph.fields if field in self)

    def __len__(self) -> int:
        return sum(field in self for field in self._graph.fields)

    def writers(self, field: str) -> list[int]:
        """The steps that the field's value comes from."""
        self._require(field)
        return self._fold.writers.get(field, [])

    def load(self, fields: Iterable[str]) -> None:
        for field in fields:
            self._require(field)

    def apply(self, changes: Iterable[Change], place: str, step: int) -> None:
        with self._lock:
            for change in changes:
                write, field = _Write(change, place, step), change.field
                if write.replaces:
                    self._loaded.add(field)
                    self._pending.pop(field, None)
                if field in self._loaded:
                    self._fold.apply([change], place, step)
                else:
                    self._pending[field].append(write)

    def apply_own_patch(self) -> None:
        """Add what the visit itself committed, for a route that runs as a job of its own."""
        for patch in self._store.patches_at([self._place]):
            if patch.ref:
                self.apply(self._read([patch])[0].changes, patch.place, patch.step)
        for patch in self._patches_of_moves():
            if patch.place == f"{self._place}+":
                self.apply(self._read([patch])[0].changes, patch.place, patch.step)

    def before(self, place: str) -> "VisitState":
        """The state of another visit of the same thread."""
        return VisitState(self._store, self._graph, self._inputs.ref, place, moves=self.moves)

    def inputs(self) -> list[Change]:
        """The patch that the thread started from, or the inputs as its last move left them."""
        return self._read([self._inputs._replace(ref=current_inputs(self._inputs.ref, self.moves))])[0].changes

    def _require(self, field: str) -> None:
        if field in self._loaded:
            return
        with self._lock:
            if field not in self._loaded:
                try:
                    off_loop(lambda: self._load(field))
                except Unverified as fault:
                    self.fault = fault
                    raise

    def _load(self, field: str) -> None:
        nodes = self._graph.writers.get(field, frozenset())
        if self._former_writers:
            nodes |= self._former_writers
        in_branch = (patch for patch in self._in_split() if patch.node in nodes) if nodes else ()
        writes, _ = self._writes(field, in_branch)
        if not (writes and writes[0].replaces):
            shared = self._at_root(field, nodes)
            self.used_snapshot |= shared.from_snapshot
            self._fold.restore(field, shared.value, shared.writers)
        for write in (*writes, *self._pending.get(field, ())):
            self._fold.apply([write.change], write.place, write.step)
        self._pending.pop(field, None)
        self._loaded.add(field)

    def _at_root(self, field: str, nodes: frozenset[str]) -> _Folded:
        """The field before the split that this visit is in, if any. All items of a map share this."""
        name = f"{field}@{len(self.moves)}" if self.moves else field  # a move may add a patch before a known one
        key = (self._inputs.ref, name)
        cached: _Folded | None = self._store.cache.get(key)
        if cached and (self.use_snapshots or not cached.from_snapshot):
            folded, _ = self._fold_since(cached, field, nodes)
        else:
            is_long = bool(nodes) and self.use_snapshots and order(self._place)[0] > SNAPSHOT_FROM_PATCHES
            stored = self._snapshot(name) if is_long else None
            folded, count = self._fold_since(stored, field, nodes)
            if is_long and count > SNAPSHOT_FROM_PATCHES:
                self._store.save_snapshot(name, to_json([folded.last, folded.value, folded.writers]))
            if not (stored or count >= CACHE_FROM_PATCHES or (count > 1 and folded.size >= CACHE_FROM_BYTES)):
                return folded
        if folded is not cached:
            self._store.cache.put(key, folded)
        return folded

    def _snapshot(self, field: str) -> _Folded | None:
        if (body := self._store.snapshot(field)) is None:
            return None
        last, value, writers = from_json(body)
        return _Folded(PatchRef(*last), value, writers, len(body), from_snapshot=True)

    def _fold_since(self, known: _Folded | None, field: str, nodes: frozenset[str]) -> tuple[_Folded, int]:
        """Also returns how many patches it went through. `known` is used only if its last patch is among them."""
        visited: list[PatchRef] = []

        def is_new(patch: PatchRef) -> bool:
            visited.append(patch)
            return known is None or patch != known.last

        writes, size = self._writes(field, takewhile(is_new, self._root_patches(nodes)))
        fold, from_snapshot = Fold(self.path), False
        if known and visited[-1] == known.last and not (writes and writes[0].replaces):
            if len(visited) == 1:
                return known, 1
            fold.restore(field, known.value, known.writers)
            size, from_snapshot = size + known.size, known.from_snapshot
        for write in writes:
            fold.apply([write.change], write.place, write.step)
        return _Folded(visited[0], fold.values, fold.writers.get(field, []), size, from_snapshot), len(visited)

    def _writes(self, field: str, newest_first: Iterable[PatchRef]) -> tuple[list[_Write], int]:
        """The writes since the field was last replaced, oldest first, and the size of the patches that hold them."""
        found: list[_Write] = []
        patches, count, size = iter(newest_first), 1, 0
        while some := list(islice(patches, count)):
            for patch, parsed in zip(some, self._read(some), strict=True):
                changes = [each for each in parsed.changes if each.field == field]
                size += parsed.size if changes else 0
                for change in reversed(changes):
                    if is_seen(change, patch.place, self.path):
                        found.append(_Write(change, patch.place, patch.step))
                        if found[-1].replaces:
                            return found[::-1], size
            count = min(count * 2, MAX_BLOBS_PER_QUERY)
        return found[::-1], size

    def _read(self, patches: list[PatchRef]) -> list[_Parsed]:
        kept = {self._inputs.ref: self._parsed_inputs} if self._parsed_inputs else {}
        found = kept | self._parse({patch.ref for patch in patches} - kept.keys())
        self._parsed_inputs = found.get(self._inputs.ref)
        return [found[patch.ref] for patch in patches]

    def _parse(self, refs: set[str]) -> dict[str, _Parsed]:
        cache = self._store.cache
        found: dict[str, _Parsed] = {ref: parsed for ref in refs if (parsed := cache.get(ref))}
        if missing := refs - found.keys():
            for ref, body in self._store.blobs(missing).items():
                found[ref] = _Parsed(unpack(body), len(body))
                # A large patch is worth keeping only if it will be read again, by the other branches of a split.
                if len(body) >= CACHE_FROM_BYTES and (self.path or ref == self._inputs.ref):
                    cache.put(ref, found[ref])
        return found

    def _root_patches(self, nodes: frozenset[str]) -> Iterator[PatchRef]:
        if not self.moves:
            return self._patches_of_steps(nodes)
        moved = [patch for patch in reversed(self._patches_of_moves()) if precedes(patch.place, self._place)]
        return heapq.merge(moved, self._patches_of_steps(nodes), key=lambda patch: order(patch.place), reverse=True)

    def _patches_of_moves(self) -> list[PatchRef]:
        return [PatchRef(move.place, 0, "", move.patch_ref) for move in self.moves if move.patch_ref]

    def _patches_of_steps(self, nodes: frozenset[str]) -> Iterator[PatchRef]:
        """The patches of `nodes` up to this visit or its outermost split, in the reverse of merge order."""
        slots = order(self._place)
        last_visit = slots[0] if self.path else slots[0] - 1
        if nodes and (last_visit > 0 or (slots[0] > 0 and self._may_have_split(START))):
            # Step numbers follow the root's visits. Only inside a split do they differ from the merge order.
            for visit, patches in groupby(self._steps(nodes), key=lambda patch: order(patch.place)[0]):
                if visit <= last_visit:
                    seen = (patch for patch in patches if visit < slots[0] or patch.place == str(visit))
                    yield from sorted(seen, key=lambda patch: order(patch.place), reverse=True)
        yield self._inputs

    def _steps(self, nodes: frozenset[str]) -> Iterator[PatchRef]:
        up_to, limit = self._split_step(), FIRST_PAGE
        while page := self._store.patches_by(nodes, up_to=up_to, limit=limit):
            yield from page
            if len(page) < limit:
                return
            up_to, limit = page[-1].step - 1, min(limit * 2, MAX_PAGE)

    def _split_step(self) -> int | None:
        """The step that began the outermost split. No later one wrote the state that its branches share."""
        if not self.path:
            return None
        split = str(order(self._place)[0])
        return 0 if split == INPUTS else next((each.step for each in self._along_path() if each.place == split), None)

    def _along_path(self) -> list[PatchRef]:
        """The completed visits on the way from the outermost split to this visit."""
        if self._visits is None:
            slots = self._place.split(".")
            places = [slots[0]]
            for depth in range(2, len(slots), 2):
                places += [extend(".".join(slots[:depth]), visit) for visit in range(1, int(slots[depth]) + 1)]
            self._visits = self._store.patches_at(places[:-1])
        return self._visits

    def _may_have_split(self, node: str) -> bool:
        is_split = bool(node in self._graph.nodes and self._graph.nodes[node].split)
        return is_split or node == PATCH or node in self._former_writers  # a patch at a split takes its node's place

    def _in_split(self) -> list[PatchRef]:
        """The patches that this visit sees inside the outermost split, in the reverse of merge order."""
        if not self.path or order(self._place)[2:] == (1,):
            return []
        found = [patch for patch in self._along_path() if path_of(patch.place)]
        for patch in list(found):
            if self._may_have_split(patch.node) and not self._place.startswith(f"{patch.place}."):
                found += self._store.patches_under(patch.place)
        seen = (patch for patch in found if patch.ref and precedes(patch.place, self._place))
        return sorted(seen, key=lambda patch: order(patch.place), reverse=True)
