from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, overload

from workflow.definition.draft import Draft
from workflow.definition.fields import Append, Field, Patch
from workflow.definition.graph import NEXT, GateSpec, Graph, Limits, NodeKind, NodeSpec, SplitSpec
from workflow.definition.nodes import Approval, Gate, Node, Wait, refuse_generator
from workflow.definition.options import EffectOptions, IdempotentOptions, RetryOptions
from workflow.definition.state import State, fields_of
from workflow.definition.values import Approved, Budget, Choice, Risk
from workflow.errors import FlowError
from workflow.money import dollars, to_nanos

if TYPE_CHECKING:
    from workflow.running.context import Context

T = TypeVar("T")
S = TypeVar("S", bound=State)

Declare = Callable[[Callable[[S, "Context"], Patch | Awaitable[Patch]]], Node]
DeclareGuarded = Callable[[Callable[[S, "Context", Approved[T]], Patch | Awaitable[Patch]]], Node]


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
    ) -> None:
        if not (isinstance(state, type) and issubclass(state, State)):
            raise FlowError(f"Flow {name}: its state must be a subclass of vidima.State.")
        self.name, self.state, self.version = name, state, version
        self.budget = budget or Budget()
        self.daily_usd = None if daily_usd is None else dollars(daily_usd)
        self.fields = fields_of(state)
        self._draft = Draft(name, version, self.fields)
        self.facts = self._draft.field_names("`facts`", facts)
        self.nodes, self.routes = self._draft.nodes, self._draft.routes

    def __repr__(self) -> str:
        return f"<Flow {self.name} v{self.version}>"

    @cached_property
    def graph(self) -> Graph:
        """The flow as data, checked. Nothing can be added to the flow afterwards."""
        from workflow.definition.checks import check  # networkx is slow to import

        graph = self._draft.graph(None if self.daily_usd is None else to_nanos(self.daily_usd))
        check(graph)
        self._draft.is_closed = True
        return graph

    def pure(self, **options: Unpack[RetryOptions]) -> Declare[S]:
        """A node that computes from the state alone."""
        return lambda body: self._draft.add_function(NodeKind.PURE, body, None, options)

    def recorded(self, **options: Unpack[RetryOptions]) -> Declare[S]:
        """A node that calls models, or tools that are safe to repeat. A new attempt reuses completed calls."""
        return lambda body: self._draft.add_function(NodeKind.RECORDED, body, None, options)

    @overload
    def idempotent(self, **options: Unpack[IdempotentOptions]) -> Declare[S]: ...
    @overload
    def idempotent(self, *, approval: Approval[T], **options: Unpack[IdempotentOptions]) -> DeclareGuarded[S, T]: ...
    def idempotent(self, *, approval: Approval[Any] | None = None, **options: Any) -> Callable[..., Node]:
        """A side effect that its service performs once for each `ctx.key`, however often it is asked."""
        return lambda body: self._draft.add_function(NodeKind.IDEMPOTENT, body, approval, options)

    @overload
    def non_idempotent(self, **options: Unpack[EffectOptions]) -> Declare[S]: ...
    @overload
    def non_idempotent(self, *, approval: Approval[T], **options: Unpack[EffectOptions]) -> DeclareGuarded[S, T]: ...
    def non_idempotent(self, *, approval: Approval[Any] | None = None, **options: Any) -> Callable[..., Node]:
        """A side effect that the engine never repeats. Where its outcome is unknown, an admin settles it."""
        return lambda body: self._draft.add_function(NodeKind.NON_IDEMPOTENT, body, approval, options)

    def gate(
        self,
        name: str,
        *,
        subject: Field[T],
        evidence: Sequence[Field[Any]] = (),
        role: str = "reviewer",
        feedback: Append[str] | None = None,
        editable: bool | Sequence[str] = False,
        recheck: Node | None = None,
        quorum: int | Callable[[S], int] = 1,
        independent: bool = False,
        passkey: bool = False,
        risk: Callable[[S], Risk] | None = None,
        auto_approve_low_risk: bool = False,
        expires_after: timedelta | None = None,
        allow_api: bool = False,
    ) -> Gate[T]:
        """A node that waits for people of `role` to decide on `subject`, which they see beside `evidence`."""
        draft = self._draft
        draft.check_name(role)
        if auto_approve_low_risk and risk is None:
            raise draft.error(f"{name} needs a `risk` function to approve low risks by itself.")
        terms = GateSpec(
            subject=draft.field_names(name, [subject])[0],
            evidence=draft.field_names(name, [field for field in evidence if field is not subject]),
            role=role,
            feedback=draft.field_names(name, [feedback])[0] if feedback else None,
            editable=bool(editable),
            recheck=draft.spec(recheck).name if recheck else None,
            quorum=None if callable(quorum) else draft.count(name, "quorum", quorum),
            independent=independent,
            passkey=passkey,
            auto_approve_low_risk=auto_approve_low_risk,
            allow_api=allow_api,
        )
        writes = tuple(filter(None, [terms.feedback, terms.subject if editable else None]))
        expiry = None if expires_after is None else draft.seconds(name, "expires_after", expires_after)
        gate = Gate(name, subject, quorum, risk)
        limits = Limits(expires_after_seconds=expiry)
        draft.add(gate, NodeSpec(name=name, kind=NodeKind.GATE, writes=writes, gate=terms, limits=limits))
        if not isinstance(editable, bool):
            draft.limit_edits(name, editable)
        return gate

    def wait(self, name: str, *, until: Callable[[S], datetime] | None = None, into: Append[Any] | None = None) -> Node:
        """Holds no worker. Goes on at `until`, or once `send` brings a value for `into`, whichever is first."""
        if not (isinstance(into, Append) or (into is None and until)):
            raise self._draft.error(f"{name} needs `until`, or an Append field as `into`, or both.")
        wait = Wait(name, until)
        writes = self._draft.field_names(name, [into] if into else [])
        self._draft.add(wait, NodeSpec(name=name, kind=NodeKind.WAIT, writes=writes))
        return wait

    def chain(self, *nodes: Node) -> None:
        for node, following in pairwise(nodes):
            self._draft.wire(node, edges={NEXT: self._draft.target(following)})

    def route(self, after: Node, /, **targets: Node) -> Callable[[Callable[[S, Context], Choice]], object]:
        """Declares the function that picks one of `targets`, by its label, from the state that `after` leaves."""

        def declare(choose: Callable[[S, Context], Choice]) -> object:
            refuse_generator(choose, f"the route after {after.name}")
            self._draft.wire(after, edges=self._edges(**targets), routed=True)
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
        self._draft.wire(gate, outcomes=True, edges=edges)

    def fallback(
        self, node: Node, *, error: Node | None = None, visits: Node | None = None, budget: Node | None = None
    ) -> None:
        """Where to go when `node` is out of attempts, visits or budget. Without one the thread fails."""
        spec = self._draft.spec(node)
        added = self._edges(error=error, visits=visits, budget=budget)
        if repeated := sorted(added.keys() & spec.fallbacks.keys()):
            raise self._draft.error(f"{spec.name} already has a fallback for `{repeated[0]}`.")
        self._draft.amend(spec, fallbacks=spec.fallbacks | added)

    def fork(self, after: Node, *, to: Sequence[Node], join: Node) -> None:
        """Each branch starts at a node of `to` and is wired to `join` with ordinary edges."""
        self._draft.wire(after, split=SplitSpec(to=tuple(map(self._draft.target, to)), join=self._draft.target(join)))

    def map(self, after: Node, *, over: Field[Sequence[Any]], to: Node, join: Node, at_once: int = 8) -> None:
        """One branch for each item, wired like a fork's."""
        draft = self._draft
        spec = self._draft.spec(after)
        split = SplitSpec(to=(draft.target(to),), join=draft.target(join), over=draft.field_names(spec.name, [over])[0])
        limits = spec.limits.model_copy(update={"at_once": draft.count(spec.name, "at_once", at_once)})
        draft.wire(after, split=split, limits=limits)

    def _edges(self, /, **targets: Node | None) -> dict[str, str]:
        return {label: self._draft.target(node) for label, node in targets.items() if node is not None}
