"""Deciding a list item by item: what a person changed, how that is signed, and the list that results.

The rest of an answer is in `decisions.py`. Items are named by their position in the request's subject, from 0.
"""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self
from uuid import UUID

from pydantic_core import from_json, to_json

from workflow.definition.graph import Graph
from workflow.definition.stored_json import Json, tag_of
from workflow.errors import Refused
from workflow.machine.blobs import SALT_BYTES, BlobRecord, new_blob
from workflow.machine.gates import changed_outside
from workflow.machine.manifest import Manifest

Claim = dict[str, Any]  # `items` in a decision's statement and event. It holds positions and a digest, and no content.


def items_in(subject: Json) -> list[Json]:
    """A Sequence that is a tuple is stored with a tag."""
    items: list[Json] = subject["value"] if tag_of(subject) else subject
    return items


@dataclass(frozen=True)
class ItemChanges:
    """Every other item is approved as it was shown."""

    rejected: Collection[int] = ()
    edited: Mapping[int, Any] = field(default_factory=dict)  # whole and in stored form, by the time of `decide`
    changes_rules: bool = False  # the list that results would need another role, or a quorum

    def __bool__(self) -> bool:
        return bool(self.rejected or self.edited)

    @classmethod
    def of(cls, claim: Claim, read: Callable[[str], bytes]) -> Self:
        values = from_json(read(claim["edits_ref"])) if claim["edited"] else []
        return cls(frozenset(claim["rejected"]), dict(zip(claim["edited"], values, strict=True)))

    def apply(self, subject: Json) -> Json:
        rejected = set(self.rejected)
        kept = [self.edited.get(at, item) for at, item in enumerate(items_in(subject)) if at not in rejected]
        return subject | {"value": kept} if tag_of(subject) else kept

    def claim(self, chain: UUID, subject: Json, comment_salt: bytes | None) -> tuple[Claim, BlobRecord | None]:
        """Also the blob of the edited items. A passkey signs its digest in advance, so its salt is derived."""
        edited = sorted(self.edited)
        salt = comment_salt and hashlib.sha256(comment_salt + b"items").digest()[:SALT_BYTES]
        blob = new_blob(chain, to_json([self.edited[at] for at in edited]), salt) if edited else None
        claim = {"count": len(items_in(subject)), "rejected": sorted(set(self.rejected)), "edited": edited}
        return {**claim, "edits_ref": blob.digest if blob else None}, blob


def check_positions(graph: Graph, gate: str, count: int, rejected: Collection[int], edited: Collection[int]) -> None:
    """Raises `Refused`."""
    if not graph.gate(gate).per_item:
        raise Refused(f"{gate} is decided as a whole: its gate lacks per_item=True.")
    if edited and not graph.gate(gate).editable:
        raise Refused(f"{gate} does not take edits. Its items can be approved or rejected.")
    for at in (*rejected, *edited):
        if type(at) is not int or not 0 <= at < count:
            raise Refused(f"There is no item at position {at!r}. The list has {count:,}, counted from 0.")
    if both := set(rejected) & set(edited):
        raise Refused(f"The item at position {min(both)} is both edited and rejected.")
    if len(set(rejected)) == count:
        raise Refused("Every item is rejected, so there is nothing to approve. Reject the request instead.")


def check_changes(graph: Graph, gate: str, subject: Json, changes: ItemChanges) -> None:
    """Raises `Refused`."""
    items = items_in(subject) if graph.gate(gate).per_item else []
    check_positions(graph, gate, len(items), changes.rejected, changes.edited)
    paths = graph.editable_paths(gate)
    for at, item in changes.edited.items() if paths else ():
        if outside := changed_outside(paths, [items[at]], [item]):
            changed = ".".join((str(at), *outside[0][1:]))
            allowed = ", ".join(f"`{'.'.join(path)}`" for path in paths)
            raise Refused(f"This edit would change `{changed}`, and {gate} takes edits only to {allowed}.")


def always_asks_again(graph: Graph, manifest: Manifest, *, has_edits: bool) -> bool:
    """Whether changed items lead to a new request, whatever the changes are.

    A rejection alone can raise a total, if the item is a credit. So it is checked again as an edit is.
    """
    gate = graph.gate(manifest.gate)
    return bool(gate.recheck) or manifest.quorum > 1 or (has_edits and (gate.independent or manifest.independent))
