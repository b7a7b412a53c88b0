"""A flow's graph as data. The state machine follows it, the database stores it, and the fingerprint covers it."""

from collections.abc import Iterator
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, field_validator

from workflow.signing.canonical import digest_of

START, END, FAIL, CANCEL = "START", "END", "FAIL", "CANCEL"
ENDINGS = (END, FAIL, CANCEL)
UNCLASSED = "unclassed"  # the node at which a pydantic-ai agent may run any of its tools
PATCH = "(patch)"  # stands for the node in the step of an admin's patch; no node can have this name
NEXT = "next"  # the label of a plain edge
UNDO = "undo"  # the label of the way from an effect to the node that undoes it
DEFAULT_QUEUE = "default"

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
    CALL = "call"


EFFECTS = (NodeKind.IDEMPOTENT, NodeKind.NON_IDEMPOTENT)


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True)


class FieldSpec(Spec):
    rule: Rule
    type: str  # its structure; for an Append, that of one item


class LimitSpec(Spec):
    """A `Limit` without its key function."""

    name: str
    rate: int | None = None
    per_seconds: float = 0
    at_once: int | None = None
    is_keyed: bool = False

    def __str__(self) -> str:
        sizes = [self.rate and f"{self.rate:,} in {self.per_seconds:g} s", self.at_once and f"{self.at_once:,} at once"]
        return " and ".join(map(str, filter(None, sizes))) + (" for each key" if self.is_keyed else "")


class Limits(Spec):
    """These may be tuned without a new version, so the fingerprint leaves them out."""

    attempts: int = 3
    timeout_seconds: float = 600
    max_calls: int = 25
    key_ttl_seconds: float = 86_400
    at_once: int | None = None
    expires_after_seconds: float | None = None
    has_probe: bool = False
    ends_only_by_value: bool = False  # a wait with no `until`
    shared: tuple[LimitSpec, ...] = ()  # with other threads
    queue: str = DEFAULT_QUEUE
    isolated: bool = False


class GateSpec(Spec):
    subject: str
    evidence: tuple[str, ...] = ()
    role: str | None = "reviewer"  # None where it is computed from the state
    feedback: str | None = None
    editable: bool = False
    editable_paths: tuple[Path, ...] = ()  # the members that an edit may change; empty means all
    recheck: str | None = None
    quorum: int | None = 1  # None where it is computed from the state
    independent: bool = False
    passkey: bool = False
    auto_approve_low_risk: bool = False
    learn_risk: bool = False
    allow_api: bool = False
    per_item: bool = False

    @property
    def writes_subject(self) -> bool:
        """By an edit, or by a decision that rejects some of its items."""
        return self.editable or self.per_item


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
    calls: str | None = None  # the name of the flow that it runs as a child thread
    undo: str | None = None  # the effect that reverses this one
    edges: dict[str, str] = {}  # label to target
    routed: bool = False
    split: SplitSpec | None = None
    fallbacks: dict[str, str] = {}
    limits: Limits = Limits()
    implied: bool = False  # derived from the declared nodes, so the fingerprint leaves it out

    @property
    def is_effect(self) -> bool:
        return self.kind in EFFECTS

    @property
    def may_act(self) -> bool:
        """Whether it is an effect, or calls a flow, which may have some."""
        return self.is_effect or bool(self.calls)

    @property
    def takes_values(self) -> bool:
        """Whether it is a wait that a value can be sent to. The value goes into the one field that it writes."""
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


def _agent_effects(nodes: dict[str, NodeSpec]) -> Iterator[tuple[NodeSpec, str]]:
    """Each effect that is an agent's tool, with the tool's name. It is recognised by how `Agent` names and wires it."""
    for node in nodes.values():
        agent, _, tool = node.name.rpartition(".")
        if node.is_effect and node.writes == ("tool_result",) and node.edges == {NEXT: f"{agent}.report"}:
            yield node, tool


class Graph(Spec):
    format: Literal[1] = 1
    name: str
    version: int
    fields: dict[str, FieldSpec]
    nodes: dict[str, NodeSpec]  # START is one of them; the ENDINGS are not
    daily_nanos: int | None = None  # like the limits, it may be tuned without a new version

    @field_validator("nodes")
    @classmethod
    def _with_implied_gates(cls, given: dict[str, NodeSpec]) -> dict[str, NodeSpec]:
        """Add a gate to each agent effect that has none. It is used once an admin has given up on an earlier call."""
        declared = {name: node for name, node in given.items() if not node.implied}
        gates = [
            NodeSpec(
                name=cls.tool_gate(node.name),
                kind=NodeKind.GATE,
                gate=GateSpec(subject="tool_call", evidence=("transcript",)),
                edges={"approved": node.name, "rejected": node.edges[NEXT]},
                implied=True,
            )
            for node, _ in _agent_effects(declared)
        ]
        return declared | {gate.name: gate for gate in gates if gate.name not in declared}

    @cached_property
    def declared(self) -> dict[str, NodeSpec]:
        return {name: node for name, node in self.nodes.items() if not node.implied}

    @cached_property
    def agent_effects(self) -> dict[str, str]:
        """Maps each such node to the name of its tool."""
        return {node.name: tool for node, tool in _agent_effects(self.nodes)}

    def may_run_same_tool(self, one: str, other: str) -> bool:
        tools = {self.agent_effects.get(one), self.agent_effects.get(other)}
        of_one_agent = one.rpartition(".")[0] == other.rpartition(".")[0]
        return None not in tools and (len(tools) == 1 or (of_one_agent and UNCLASSED in tools))

    @staticmethod
    def tool_gate(node: str) -> str:
        return f"{node}.approval"

    def guarded(self, tool: NodeSpec) -> NodeSpec:
        """An agent's effect with its gate as `approval`. Behind an implied gate it can still read the whole state."""
        if tool.approval:
            return tool
        return tool.model_copy(update={"approval": ((self.tool_gate(tool.name),),), "reads": tuple(self.fields)})

    @cached_property
    def structure(self) -> dict[str, Any]:
        """Defaults are left out, so that an option added in a later release changes no fingerprint."""
        nodes = {name: True if node.implied else {"limits"} for name, node in self.nodes.items()}
        left_out: dict[str, Any] = {"nodes": nodes, "daily_nanos": True}
        return self.model_dump(mode="json", exclude=left_out, exclude_defaults=True)

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.structure)

    @cached_property
    def revisited(self) -> frozenset[str]:
        """The nodes that one branch can visit twice. Visits to other nodes are not counted."""
        import networkx as nx  # slow to import

        if any(node.gate and node.gate.writes_subject for node in self.nodes.values()):
            return frozenset(self.nodes)  # an edit moves a thread back without an edge
        pairs = ((name, target) for name, node in self.nodes.items() for _, target in node.ways_out())
        edges: nx.DiGraph[str] = nx.DiGraph(pairs)
        loops = (part for part in nx.strongly_connected_components(edges) if len(part) > 1)
        return frozenset(nx.nodes_with_selfloops(edges)).union(*loops, self.nodes.keys() - self.declared.keys())

    @cached_property
    def writers(self) -> dict[str, frozenset[str]]:
        """By field, the nodes whose patches can change it. A gate's patch holds an edit or a comment."""
        fields = {
            name: {*node.writes, *((node.gate.subject, node.gate.feedback) if node.gate else ())}
            for name, node in self.nodes.items()
        }
        fields[PATCH] = {*self.fields} - {*self.inputs}
        return {field: frozenset(name for name in fields if field in fields[name]) for field in self.fields}

    @cached_property
    def has_calls(self) -> bool:
        return any(node.calls for node in self.nodes.values())

    @cached_property
    def undo_nodes(self) -> dict[str, str]:
        """Maps each effect that can be undone to the node that undoes it."""
        return {name: node.undo for name, node in self.nodes.items() if node.undo}

    @property
    def may_undo(self) -> bool:
        return self.has_calls or bool(self.undo_nodes)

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

    def is_tool_gate(self, name: str) -> bool:
        return name in map(self.tool_gate, self.agent_effects)

    def editable_paths(self, gate: str) -> tuple[Path, ...]:
        """What an edit at the gate is limited to. Empty where all of the subject may change."""
        return self.gate(gate).editable_paths or ((("arguments",),) if self.is_tool_gate(gate) else ())

    def unlocked_by(self, gate: str) -> list[NodeSpec]:
        if self.nodes[gate].implied:
            return [self.guarded(self.nodes[self.nodes[gate].edges["approved"]])]
        return [node for node in self.nodes.values() if gate in node.guards]


class Verb(StrEnum):
    SET = "set"
    SET_LOCAL = "set_local"
    APPEND = "append"
    CLEAR = "clear"
    ADD = "add"
    UNSET = "unset"  # only in the patch of a move


class Change(NamedTuple):
    verb: str
    field: str
    value: Any
