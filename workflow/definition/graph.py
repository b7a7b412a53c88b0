"""A flow as data: what the rules follow, what is stored, and what its fingerprint covers."""

from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from workflow.signing.canonical import digest_of

START, END, FAIL = "START", "END", "FAIL"
NEXT = "next"  # the label of a plain edge

Path = tuple[str, ...]  # keys in stored JSON; `*` stands for every item
Rule = Literal["input", "replace", "local", "append", "sum"]


class NodeKind(StrEnum):
    START = "start"
    PURE = "pure"
    RECORDED = "recorded"
    IDEMPOTENT = "idempotent"
    NON_IDEMPOTENT = "non_idempotent"
    GATE = "gate"
    WAIT = "wait"


EFFECTS = (NodeKind.IDEMPOTENT, NodeKind.NON_IDEMPOTENT)


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True)


class FieldSpec(Spec):
    rule: Rule
    type: str  # its structure; for an Append, that of one item


class Limits(Spec):
    """These may be tuned without a new version, so the fingerprint leaves them out."""

    attempts: int = 3
    timeout_seconds: float = 600
    max_calls: int = 25
    key_ttl_seconds: float = 86_400
    at_once: int | None = None
    expires_after_seconds: float | None = None
    has_probe: bool = False


class GateSpec(Spec):
    subject: str
    evidence: tuple[str, ...] = ()
    role: str = "reviewer"
    feedback: str | None = None
    editable: bool = False
    editable_paths: tuple[Path, ...] = ()  # the members that an edit may change; empty where it names none
    recheck: str | None = None
    quorum: int | None = 1  # None where it is worked out from the state
    independent: bool = False
    passkey: bool = False
    auto_approve_low_risk: bool = False
    allow_api: bool = False


class SplitSpec(Spec):
    to: tuple[str, ...]
    join: str
    over: str | None = None  # set for a map


class NodeSpec(Spec):
    name: str
    kind: NodeKind
    writes: tuple[str, ...] = ()
    reads: tuple[str, ...] | None = None
    max_visits: int | None = None
    approval: tuple[tuple[str, ...], ...] = ()  # any one of these sets of gates unlocks it
    gate: GateSpec | None = None
    edges: dict[str, str] = {}  # label to target
    routed: bool = False
    split: SplitSpec | None = None
    fallbacks: dict[str, str] = {}
    limits: Limits = Limits()

    @property
    def is_effect(self) -> bool:
        return self.kind in EFFECTS

    @property
    def takes_values(self) -> bool:
        """Whether it is a wait that a value can be sent to. That goes into the one field that it writes."""
        return self.kind == NodeKind.WAIT and bool(self.writes)

    @property
    def guards(self) -> set[str]:
        return {gate for gates in self.approval for gate in gates}

    def ways_out(self) -> Iterator[tuple[str, str]]:
        """Label and target of every edge, fallbacks included."""
        yield from self.edges.items()
        if self.split:
            yield from (("map" if self.split.over else "fork", target) for target in self.split.to)
            if self.split.over:
                yield "join", self.split.join  # taken at once when there are no items
        yield from self.fallbacks.items()


class Graph(Spec):
    format: Literal[1] = 1
    name: str
    version: int
    fields: dict[str, FieldSpec]
    nodes: dict[str, NodeSpec]  # START is one of them; END and FAIL are not
    daily_nanos: int | None = None  # like the limits, it may be tuned without a new version

    @cached_property
    def structure(self) -> dict[str, Any]:
        """Defaults are left out, so that an option added in a later release changes no fingerprint."""
        tunable: dict[str, Any] = {"nodes": {"__all__": {"limits"}}, "daily_nanos": True}
        return self.model_dump(mode="json", exclude=tunable, exclude_defaults=True)

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.structure)

    @cached_property
    def revisited(self) -> frozenset[str]:
        """The nodes that one branch can come to twice. Visits to the rest need no counting."""
        import networkx as nx  # slow to import

        if any(node.gate and node.gate.editable for node in self.nodes.values()):
            return frozenset(self.nodes)  # an edit sends a thread back along no edge
        pairs = ((name, target) for name, node in self.nodes.items() for _, target in node.ways_out())
        edges: nx.DiGraph[str] = nx.DiGraph(pairs)
        loops = (part for part in nx.strongly_connected_components(edges) if len(part) > 1)
        return frozenset(nx.nodes_with_selfloops(edges)).union(*loops)

    @property
    def inputs(self) -> list[str]:
        return [name for name, field in self.fields.items() if field.rule == "input"]

    def is_gate(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].gate is not None

    def gate(self, name: str) -> GateSpec:
        gate = self.nodes[name].gate
        if gate is None:
            raise KeyError(name)
        return gate

    def unlocked_by(self, gate: str) -> list[NodeSpec]:
        return [node for node in self.nodes.values() if gate in node.guards]
