"""A graph while it is being declared. Mistakes that show at one declaration are refused here, on their own line."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from workflow.definition import options
from workflow.definition.converters import Unstorable
from workflow.definition.fields import Field, Input
from workflow.definition.graph import FieldSpec, Graph, Limits, NodeKind, NodeSpec
from workflow.definition.nodes import END, FAIL, START, Approval, Gate, Node, Route, function_name
from workflow.definition.typenames import describe
from workflow.errors import FlowError

_NAME = re.compile(r"\w[\w.-]{0,99}")


class Draft:
    def __init__(self, name: str, version: int, fields: Mapping[str, Field[Any]]) -> None:
        self.name, self.version, self.fields = name, version, fields
        self.nodes: dict[str, Node] = {START.name: START}
        self.specs = {START.name: NodeSpec(name=START.name, kind=NodeKind.START)}
        self.routes: dict[str, Route] = {}
        self._editable: dict[str, tuple[str, ...]] = {}  # by gate, the members as they were named
        self.is_closed = False
        self.check_name(name)
        self.count("the flow", "version", version)

    def error(self, message: str) -> FlowError:
        return FlowError(f"Flow {self.name}: {message}")

    def check_name(self, name: str) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise self.error(f"{name!r} is not a name; use up to 100 letters, digits, `_`, `-` and `.`.")

    def count(self, owner: str, option: str, value: object, *, least: int = 1) -> int:
        if type(value) is not int or not least <= value < 2**31:
            raise self.error(f"`{option}` of {owner} must be a whole number of at least {least}.")
        return value

    def seconds(self, owner: str, option: str, value: object) -> float:
        if not isinstance(value, timedelta) or not timedelta(0) < value < timedelta(days=36_500):
            raise self.error(f"`{option}` of {owner} must be a positive timedelta.")
        return value.total_seconds()

    def field_names(self, owner: str, fields: Iterable[Field[Any]]) -> tuple[str, ...]:
        fields = list(fields)
        for field in fields:
            if not isinstance(field, Field) or self.fields.get(field.name) is not field:
                raise self.error(f"{owner} names {field!r}, which is not a field of this flow's state.")
        return tuple(dict.fromkeys(field.name for field in fields))

    def name_of(self, node: Node) -> str:
        if node is not END and node is not FAIL and self.nodes.get(getattr(node, "name", "")) is not node:
            raise self.error(f"{getattr(node, '__name__', node)} is not a node of this flow.")
        return node.name

    def target(self, node: Node) -> str:
        if node is START:
            raise self.error("no edge can lead to START.")
        return self.name_of(node)

    def spec(self, node: Node) -> NodeSpec:
        if node is END or node is FAIL:
            raise self.error(f"no edge can leave {node.name}.")
        return self.specs[self.name_of(node)]

    def add(self, node: Node, spec: NodeSpec) -> None:
        self.check_name(node.name)
        if node.name in (*self.nodes, END.name, FAIL.name):
            raise self.error(f"there is already a node called {node.name}.")
        if inputs := [name for name in spec.writes if isinstance(self.fields[name], Input)]:
            raise self.error(f"{node.name} would write `{inputs[0]}`, and an Input is never written.")
        self.nodes[node.name] = node
        self.amend(spec)

    def amend(self, spec: NodeSpec, **changes: Any) -> None:
        if self.is_closed:
            raise self.error(f"{spec.name} was declared or wired after the flow was first used.")
        self.specs[spec.name] = spec.model_copy(update=changes)

    def wire(self, node: Node, *, outcomes: bool = False, **way_out: Any) -> None:
        spec = self.spec(node)
        if (spec.kind == NodeKind.GATE) != outcomes:
            raise self.error(f"a gate, and nothing else, is wired with `flow.outcomes`; see {spec.name}.")
        if spec.edges or spec.split:
            raise self.error(f"{spec.name} already has a way out; choose with `route`, or go several ways with `fork`.")
        self.amend(spec, **way_out)

    def limit_edits(self, gate: str, members: Sequence[str]) -> None:
        is_list = isinstance(members, list | tuple) and all(isinstance(member, str) for member in members)
        if not (is_list and members):
            raise self.error(f'`editable` of {gate} must be True, False or a list of members, such as ["amount_usd"].')
        self._editable[gate] = tuple(members)

    def add_function(
        self, kind: NodeKind, body: Callable[..., Any], approval: Approval[Any] | None, given: Mapping[str, Any]
    ) -> Node:
        name = function_name(body)
        if unknown := sorted(given.keys() - options.ALLOWED[kind]):
            raise self.error(f"{name} is {kind}, which has no option `{unknown[0]}`.")
        parameters = ("state", "ctx", "approved") if approval else ("state", "ctx")
        try:
            inspect.signature(body).bind(*parameters)
        except TypeError:
            raise self.error(f"{name} must take ({', '.join(parameters)}).") from None
        alternatives = approval.alternatives if approval else frozenset()
        node = Node(name, body, given.get("probe"))
        spec = NodeSpec(
            name=name,
            kind=kind,
            writes=tuple(sorted(self.field_names(name, given.get("writes", ())))),
            reads=tuple(sorted(self.field_names(name, given["reads"]))) if "reads" in given else None,
            max_visits=self.count(name, "max_visits", given["max_visits"]) if "max_visits" in given else None,
            approval=tuple(sorted(tuple(sorted(map(self.name_of, gates))) for gates in alternatives)),
            limits=self._limits(name, kind, given),
        )
        self.add(node, spec)
        return node

    def _limits(self, name: str, kind: NodeKind, given: Mapping[str, Any]) -> Limits:
        limits: dict[str, Any] = {"has_probe": given.get("probe") is not None}
        if kind == NodeKind.NON_IDEMPOTENT:
            limits["attempts"] = 1
        for option, least in (("attempts", 1), ("max_calls", 0)):
            if option in given:
                limits[option] = self.count(name, option, given[option], least=least)
        for option in ("timeout", "key_ttl"):
            if option in given:
                limits[f"{option}_seconds"] = self.seconds(name, option, given[option])
        return Limits(**limits)

    def graph(self, daily_nanos: int | None) -> Graph:
        fields = {name: FieldSpec(rule=each.rule, type=describe(each.annotation)) for name, each in self.fields.items()}
        nodes = self.specs | {name: self._with_editable_paths(name) for name in self._editable}
        return Graph(name=self.name, version=self.version, fields=fields, nodes=nodes, daily_nanos=daily_nanos)

    def _with_editable_paths(self, name: str) -> NodeSpec:
        """Members are looked up last, since an agent sets `edited_part` after it has declared the gate."""
        gate, spec, paths = self.nodes[name], self.specs[name], set()
        assert isinstance(gate, Gate) and spec.gate
        for member in self._editable[name]:
            try:
                paths.add(gate.edited_part.path + gate.edited_part.codec.stored_path(member))
            except Unstorable as error:
                raise self.error(f"`editable` of {name} names `{member}`: {error}.") from None
        return spec.model_copy(update={"gate": spec.gate.model_copy(update={"editable_paths": tuple(sorted(paths))})})
