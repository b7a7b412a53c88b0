"""`Flow`, with which engineers declare and wire nodes. A mistake in one declaration is reported on its line."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar, Unpack, overload

from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.graph import NEXT, FieldSpec, GateSpec, Graph, Limits, NodeKind, NodeSpec, SplitSpec
from workflow.definition.limits import Limit, checked_limits, refuse_disagreement
from workflow.definition.nodes import (
    END,
    ENDINGS,
    START,
    Approval,
    Gate,
    Node,
    Route,
    Wait,
    function_name,
    read_only,
    refuse_generator,
)
from workflow.definition.schedules import Schedule, Timetable
from workflow.definition.state import Append, Field, Input, Patch, State, fields_of
from workflow.definition.types import describe, list_item
from workflow.definition.values import Approved, Budget, Choice, Risk
from workflow.errors import FlowError
from workflow.money import dollars, to_nanos
from workflow.runtime.children import FlowCall
from workflow.runtime.context import Context
from workflow.teams import NAME_RULE, NO_TEAM, is_team_name

T = TypeVar("T")
S = TypeVar("S", bound=State)
C = TypeVar("C", bound=State)

Declare = Callable[[Callable[[S, Context], Patch | Awaitable[Patch]]], Node]
DeclareGuarded = Callable[[Callable[[S, Context, Approved[T]], Patch | Awaitable[Patch]]], Node]

NAME = re.compile(r"\w[\w.-]{0,99}")
_QUEUE = re.compile(r"[a-z0-9][a-z0-9_-]{0,49}")
_RESERVED_QUEUES = ("vidima", "bulk")


class Migration(NamedTuple):
    nodes: Mapping[str, str]
    state: Callable[[dict[str, Any]], Mapping[str, object]] | None


class Options(TypedDict, total=False):
    name: str  # in the graph; default: the function's
    writes: Sequence[Field[Any]]  # default: none
    reads: Sequence[Field[Any]]  # the rest is hidden; default: all, or under `approval` the inputs, subject, evidence
    max_visits: int  # since a person last decided; per item inside a map; every cycle needs one
    max_calls: int  # model and tool calls per attempt; default 25
    timeout: timedelta  # default 10 minutes
    limits: Sequence[Limit]  # an attempt starts once all of them have room
    queue: str  # only workers that take this queue run the node
    isolated: bool  # run in a process of its own, as a non-idempotent node always does


class RetryOptions(Options, total=False):
    attempts: int  # per visit, crashes included; default 3


class EffectOptions(Options, total=False):
    probe: Callable[[Any, Context], Patch | None]  # asks the outside service; None means it has not seen ctx.key
    undo: Node  # an effect that reverses this one, if the thread is cancelled or reaches FAIL


class IdempotentOptions(EffectOptions, RetryOptions, total=False):
    key_ttl: timedelta  # how long that service remembers a key; default 24 hours


_ALLOWED_OPTIONS = {
    NodeKind.PURE: RetryOptions.__optional_keys__,
    NodeKind.RECORDED: RetryOptions.__optional_keys__,
    NodeKind.IDEMPOTENT: IdempotentOptions.__optional_keys__,
    NodeKind.NON_IDEMPOTENT: EffectOptions.__optional_keys__,
}


class Flow(Generic[S]):
    """A versioned graph of nodes over a typed state. Each one at the top of a module in VIDIMA_FLOWS is loaded."""

    def __init__(
        self,
        name: str,
        state: type[S],
        *,
        version: int = 1,
        budget: Budget | None = None,
        daily_usd: Decimal | str | None = None,
        facts: Sequence[Field[Any]] = (),
        team: str | None = None,
    ) -> None:
        if not (isinstance(state, type) and issubclass(state, State)):
            raise FlowError(f"Flow {name}: its state must be a subclass of vidima.State.")
        if team is not None and not is_team_name(team):
            raise FlowError(f"Flow {name}: {team!r} cannot be its team. {NAME_RULE}")
        self.name, self.state, self.version = name, state, version
        self.team = team or NO_TEAM  # not in the graph, so a change of team needs no new version
        self.budget = budget or Budget()
        self.daily_usd = None if daily_usd is None else dollars(daily_usd)
        self.fields = fields_of(state)
        self._builder = _GraphBuilder(name, version, self.fields)
        self.facts = self._builder.field_names("`facts`", facts)
        self.nodes, self.routes, self.limits = self._builder.nodes, self._builder.routes, self._builder.limits
        self.schedules: dict[str, Schedule] = {}
        self.migrations: dict[int, Migration] = {}  # by the version that they move threads from

    def __repr__(self) -> str:
        return f"<Flow {self.name} v{self.version}>"

    @cached_property
    def graph(self) -> Graph:
        """The flow as data, checked. Nothing can be added to the flow afterwards."""
        from workflow.definition.checks import check  # networkx is slow to import

        graph = self._builder.graph(None if self.daily_usd is None else to_nanos(self.daily_usd))
        check(graph)
        for version, migration in self.migrations.items():
            if unknown := set(migration.nodes.values()) - {*graph.nodes, END.name}:
                raise self._builder.error(f"the migration from version {version} cannot lead to {min(unknown)}.")
        self._builder.is_closed = True
        return graph

    def pure(self, **options: Unpack[RetryOptions]) -> Declare[S]:
        """A node that computes from the state alone."""
        return lambda body: self._builder.add_function(NodeKind.PURE, body, None, options)

    def recorded(self, **options: Unpack[RetryOptions]) -> Declare[S]:
        """A node that calls models, or tools that are safe to repeat. A new attempt reuses completed calls."""
        return lambda body: self._builder.add_function(NodeKind.RECORDED, body, None, options)

    @overload
    def idempotent(self, **options: Unpack[IdempotentOptions]) -> Declare[S]: ...
    @overload
    def idempotent(self, *, approval: Approval[T], **options: Unpack[IdempotentOptions]) -> DeclareGuarded[S, T]: ...
    def idempotent(self, *, approval: Approval[Any] | None = None, **options: Any) -> Callable[..., Node]:
        """A side effect that its service performs once for each `ctx.key`, however often it is asked."""
        return lambda body: self._builder.add_function(NodeKind.IDEMPOTENT, body, approval, options)

    @overload
    def non_idempotent(self, **options: Unpack[EffectOptions]) -> Declare[S]: ...
    @overload
    def non_idempotent(self, *, approval: Approval[T], **options: Unpack[EffectOptions]) -> DeclareGuarded[S, T]: ...
    def non_idempotent(self, *, approval: Approval[Any] | None = None, **options: Any) -> Callable[..., Node]:
        """A side effect that the engine never repeats. Where its outcome is unknown, an admin settles it."""
        return lambda body: self._builder.add_function(NodeKind.NON_IDEMPOTENT, body, approval, options)

    def gate(
        self,
        name: str,
        *,
        subject: Field[T],
        evidence: Sequence[Field[Any]] = (),
        role: str | Callable[[S], str] = "reviewer",
        title: str | Callable[[S], str] | None = None,
        per_item: bool = False,
        feedback: Append[str] | None = None,
        editable: bool | Sequence[str] = False,
        recheck: Node | None = None,
        quorum: int | Callable[[S], int] = 1,
        independent: bool = False,
        passkey: bool = False,
        risk: Callable[[S], Risk] | None = None,
        auto_approve_low_risk: bool = False,
        learn_risk: bool = False,
        expires_after: timedelta | None = None,
        allow_api: bool = False,
    ) -> Gate[T]:
        """A node that waits for people of `role` to decide on `subject`, which they see beside `evidence`."""
        builder = self._builder
        if not callable(role):
            builder.check_name(role)
        if not (title is None or isinstance(title, str) or callable(title)):
            raise builder.error(f"`title` of {name} must be a text, or a function from the state to one.")
        if auto_approve_low_risk and risk is None:
            raise builder.error(f"{name} needs a `risk` function to approve low risks by itself.")
        if learn_risk and risk is None:
            raise builder.error(f"{name} needs a `risk` function to learn from.")
        spec = GateSpec(
            subject=builder.field_names(name, [subject])[0],
            evidence=builder.field_names(name, [field for field in evidence if field is not subject]),
            role=None if callable(role) else role,
            feedback=builder.field_names(name, [feedback])[0] if feedback else None,
            editable=bool(editable),
            recheck=builder.spec(recheck).name if recheck else None,
            quorum=None if callable(quorum) else builder.count(name, "quorum", quorum),
            independent=independent,
            passkey=passkey,
            auto_approve_low_risk=auto_approve_low_risk,
            learn_risk=learn_risk,
            allow_api=allow_api,
            per_item=per_item,
        )
        writes = tuple(filter(None, [spec.feedback, spec.subject if spec.writes_subject else None]))
        expiry = None if expires_after is None else builder.seconds(name, "expires_after", expires_after)
        gate = Gate(name, subject, quorum, risk)
        gate.role = read_only(role, f"the role of {name}") if callable(role) else None
        if title is not None:
            gate.title = read_only(title if callable(title) else lambda _: title, f"the title of {name}")
        if per_item:
            if (item := list_item(subject.annotation)) is None:
                raise builder.error(f"{name} has `per_item`, so its subject must be a Replace or a Local of a list.")
            gate.item_codec = Codec(item)
        limits = Limits(expires_after_seconds=expiry)
        builder.add(gate, NodeSpec(name=name, kind=NodeKind.GATE, writes=writes, gate=spec, limits=limits))
        if not isinstance(editable, bool):
            builder.limit_edits(name, editable)
        return gate

    def wait(self, name: str, *, until: Callable[[S], datetime] | None = None, into: Append[Any] | None = None) -> Node:
        """A node that waits, without a worker, until the time `until` or until `send` gives a value for `into`."""
        if not (isinstance(into, Append) or (into is None and until)):
            raise self._builder.error(f"{name} needs `until`, or an Append field as `into`, or both.")
        wait = Wait(name, until)
        writes = self._builder.field_names(name, [into] if into else [])
        limits = Limits(ends_only_by_value=until is None)
        self._builder.add(wait, NodeSpec(name=name, kind=NodeKind.WAIT, writes=writes, limits=limits))
        return wait

    def call(
        self,
        name: str,
        flow: Flow[C],
        *,
        inputs: Callable[[S], Mapping[str, object]] | Callable[[S, Context], Mapping[str, object]] | None = None,
        into: Callable[[C], Patch] | Callable[[C, Context], Patch] | None = None,
        writes: Sequence[Field[Any]] = (),
        max_visits: int | None = None,
    ) -> Node:
        """A node that runs `flow` as a child thread, once for each visit. `into` is given the child's final state."""
        builder = self._builder
        if not isinstance(flow, Flow):
            raise builder.error(f"{name} must call a Flow, not {flow!r}.")
        if flow.team != self.team:
            raise builder.error(f"{name} cannot call {flow.name}: a child holds its parent's data, so needs its team.")
        node = FlowCall(name, flow, inputs, into)
        spec = NodeSpec(
            name=name,
            kind=NodeKind.CALL,
            calls=flow.name,
            writes=tuple(sorted(builder.field_names(name, writes))),
            max_visits=None if max_visits is None else builder.count(name, "max_visits", max_visits),
        )
        builder.add(node, spec)
        return node

    def chain(self, *nodes: Node) -> None:
        for node, following in pairwise(nodes):
            self._builder.wire(node, edges={NEXT: self._builder.target(following)})

    def route(self, after: Node, /, **targets: Node) -> Callable[[Callable[[S, Context], Choice]], object]:
        """Declares the function that picks one of `targets`, by its label, from the state that `after` leaves."""

        def declare(choose: Callable[[S, Context], Choice]) -> object:
            refuse_generator(choose, f"the route after {after.name}")
            self._builder.wire(after, edges=self._edges(**targets), routed=True)
            self.routes[after.name] = choose
            return choose

        return declare

    def outcomes(
        self,
        gate: Gate[Any],
        *,
        approved: Node,
        rejected: Node,
        changes: Node | None = None,
        expired: Node | None = None,
    ) -> None:
        edges = self._edges(approved=approved, rejected=rejected, changes=changes, expired=expired)
        self._builder.wire(gate, outcomes=True, edges=edges)

    def fallback(
        self, node: Node, *, error: Node | None = None, visits: Node | None = None, budget: Node | None = None
    ) -> None:
        """Where to go when `node` is out of attempts, visits or budget. Without one the thread fails."""
        spec = self._builder.spec(node)
        added = self._edges(error=error, visits=visits, budget=budget)
        if repeated := sorted(added.keys() & spec.fallbacks.keys()):
            raise self._builder.error(f"{spec.name} already has a fallback for `{repeated[0]}`.")
        self._builder.update(spec, fallbacks=spec.fallbacks | added)

    def fork(self, after: Node, *, to: Sequence[Node], join: Node) -> None:
        """Each branch starts at a node of `to` and is wired to `join` with ordinary edges."""
        self._builder.wire(
            after, split=SplitSpec(to=tuple(map(self._builder.target, to)), join=self._builder.target(join))
        )

    def map(self, after: Node, *, over: Field[Sequence[Any]], to: Node, join: Node, at_once: int = 8) -> None:
        """One branch for each item, wired like a fork's."""
        builder = self._builder
        spec = self._builder.spec(after)
        split = SplitSpec(
            to=(builder.target(to),), join=builder.target(join), over=builder.field_names(spec.name, [over])[0]
        )
        limits = spec.limits.model_copy(update={"at_once": builder.count(spec.name, "at_once", at_once)})
        builder.wire(after, split=split, limits=limits)

    def migrate(
        self,
        *,
        from_version: int,
        nodes: Mapping[str, str | Node] | None = None,
        state: Callable[[dict[str, Any]], Mapping[str, object]] | None = None,
    ) -> None:
        """How threads of an earlier version move to this one.

        `nodes` maps the node where a thread stands to the node where it goes on. `state` is given the old state as
        JSON values, and returns the fields to set. Other nodes and fields are matched by name.
        """
        builder = self._builder
        if builder.count("a migration", "from_version", from_version) >= self.version:
            raise builder.error(f"it is version {self.version}, so it cannot migrate from version {from_version}.")
        if from_version in self.migrations:
            raise builder.error(f"there is already a migration from version {from_version}.")
        if not (isinstance(nodes, Mapping | None) and (state is None or callable(state))):
            raise builder.error("a migration takes `nodes` as a dict of names, and `state` as a function.")
        targets = {old: new if isinstance(new, str) else builder.name_of(new) for old, new in (nodes or {}).items()}
        for name in (*targets, *targets.values()):
            builder.check_name(name)
        if START.name in targets.values():
            raise builder.error("a migration cannot lead to START.")
        if state:
            refuse_generator(state, f"`state` of the migration from version {from_version}")
        self.migrations[from_version] = Migration(targets, state)

    def schedule(
        self,
        name: str,
        cron: str,
        *,
        tz: str = "UTC",
        inputs: Callable[[datetime], Mapping[str, object]] | None = None,
        when: Callable[[datetime], bool] | None = None,
    ) -> Schedule:
        """Start one thread at each due time of `cron` in the zone `tz`, unless `when` returns False.

        `inputs` and `when` are given that time, in that zone.
        """
        builder, timetable = self._builder, Timetable(cron, tz)
        builder.check_name(name)
        if name in self.schedules:
            raise builder.error(f"there is already a schedule called {name}.")
        if problem := timetable.problem():
            raise builder.error(f"the schedule {name} is refused: {problem}.")
        for option, function in (("inputs", inputs), ("when", when)):
            if not (function is None or callable(function)):
                raise builder.error(f"`{option}` of the schedule {name} must be a function of the due time.")
        required = [each.name for each in self.fields.values() if isinstance(each, Input) and not each.has_default]
        if required and inputs is None:
            raise builder.error(f"the schedule {name} needs `inputs`, since `{required[0]}` has no default.")
        self.schedules[name] = Schedule(name, timetable, inputs, when)
        return self.schedules[name]

    def _edges(self, /, **targets: Node | None) -> dict[str, str]:
        return {label: self._builder.target(node) for label, node in targets.items() if node is not None}


class _GraphBuilder:
    """The graph while it is being declared."""

    def __init__(self, name: str, version: int, fields: Mapping[str, Field[Any]]) -> None:
        self.name, self.version, self.fields = name, version, fields
        self.nodes: dict[str, Node] = {START.name: START}
        self.specs = {START.name: NodeSpec(name=START.name, kind=NodeKind.START)}
        self.routes: dict[str, Route] = {}
        self.limits: dict[str, tuple[Limit, ...]] = {}  # by node
        self._editable: dict[str, tuple[str, ...]] = {}  # by gate, the members named in `editable`
        self.is_closed = False
        self.check_name(name)
        self.count("the flow", "version", version)

    def error(self, message: str) -> FlowError:
        return FlowError(f"Flow {self.name}: {message}")

    def check_name(self, name: str) -> None:
        if not (isinstance(name, str) and NAME.fullmatch(name)):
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
        if node not in ENDINGS and self.nodes.get(getattr(node, "name", "")) is not node:
            raise self.error(f"{getattr(node, '__name__', node)} is not a node of this flow.")
        return node.name

    def target(self, node: Node) -> str:
        if node is START:
            raise self.error("no edge can lead to START.")
        return self.name_of(node)

    def spec(self, node: Node) -> NodeSpec:
        if node in ENDINGS:
            raise self.error(f"no edge can leave {node.name}.")
        return self.specs[self.name_of(node)]

    def add(self, node: Node, spec: NodeSpec) -> None:
        self.check_name(node.name)
        if node.name in (*self.nodes, *(each.name for each in ENDINGS)):
            raise self.error(f"there is already a node called {node.name}.")
        if inputs := [name for name in spec.writes if isinstance(self.fields[name], Input)]:
            raise self.error(f"{node.name} would write `{inputs[0]}`, and an Input is never written.")
        self.nodes[node.name] = node
        self.update(spec)

    def update(self, spec: NodeSpec, **changes: Any) -> None:
        if self.is_closed:
            raise self.error(f"{spec.name} was declared or wired after the flow was first used.")
        self.specs[spec.name] = spec.model_copy(update=changes)

    def wire(self, node: Node, *, outcomes: bool = False, **way_out: Any) -> None:
        spec = self.spec(node)
        if (spec.kind == NodeKind.GATE) != outcomes:
            raise self.error(f"a gate, and nothing else, is wired with `flow.outcomes`; see {spec.name}.")
        if spec.edges or spec.split:
            raise self.error(f"{spec.name} already has a way out; choose with `route`, or go several ways with `fork`.")
        self.update(spec, **way_out)

    def limit_edits(self, gate: str, members: Sequence[str]) -> None:
        is_list = isinstance(members, list | tuple) and all(isinstance(member, str) for member in members)
        if not (is_list and members):
            raise self.error(f'`editable` of {gate} must be True, False or a list of members, such as ["amount_usd"].')
        self._editable[gate] = tuple(members)

    def add_function(
        self, kind: NodeKind, body: Callable[..., Any], approval: Approval[Any] | None, given: Mapping[str, Any]
    ) -> Node:
        name = given.get("name", function_name(body))
        if unknown := sorted(given.keys() - _ALLOWED_OPTIONS[kind]):
            raise self.error(f"{name} is {kind}, which has no option `{unknown[0]}`.")
        parameters = ("state", "ctx", "approved") if approval else ("state", "ctx")
        try:
            inspect.signature(body).bind(*parameters)
        except TypeError:
            raise self.error(f"{name} must take ({', '.join(parameters)}).") from None
        alternatives = approval.alternatives if approval else frozenset()
        node = Node(name, body, given.get("probe"))
        shared = checked_limits(given.get("limits", ()), name)
        spec = NodeSpec(
            name=name,
            kind=kind,
            writes=tuple(sorted(self.field_names(name, given.get("writes", ())))),
            reads=tuple(sorted(self.field_names(name, given["reads"]))) if "reads" in given else None,
            max_visits=self.count(name, "max_visits", given["max_visits"]) if "max_visits" in given else None,
            approval=tuple(sorted(tuple(sorted(map(self.name_of, gates))) for gates in alternatives)),
            undo=None if given.get("undo") is None else self.spec(given["undo"]).name,
            limits=self._limits(name, kind, given, shared),
        )
        self.add(node, spec)
        self.limits[name] = shared
        if shared:
            refuse_disagreement((limit.spec, user) for user, limits in self.limits.items() for limit in limits)
        return node

    def _limits(self, name: str, kind: NodeKind, given: Mapping[str, Any], shared: Sequence[Limit]) -> Limits:
        limits: dict[str, Any] = {"has_probe": given.get("probe") is not None}
        if kind == NodeKind.NON_IDEMPOTENT:
            limits["attempts"] = 1
        for option, least in (("attempts", 1), ("max_calls", 0)):
            if option in given:
                limits[option] = self.count(name, option, given[option], least=least)
        for option in ("timeout", "key_ttl"):
            if option in given:
                limits[f"{option}_seconds"] = self.seconds(name, option, given[option])
        if "queue" in given:
            limits["queue"] = self._queue(name, given["queue"])
        if not isinstance(isolated := given.get("isolated", False), bool):
            raise self.error(f"`isolated` of {name} must be True or False, not {isolated!r}.")
        return Limits(**limits, isolated=isolated, shared=tuple(limit.spec for limit in shared))

    def _queue(self, owner: str, queue: object) -> str:
        if not (isinstance(queue, str) and _QUEUE.fullmatch(queue)):
            raise self.error(f"`queue` of {owner} must be up to 50 small letters, digits, `_` and `-`, such as erp.")
        if queue in _RESERVED_QUEUES:
            raise self.error(f"`queue` of {owner} cannot be {queue}, a name that Vidima uses itself.")
        return queue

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
