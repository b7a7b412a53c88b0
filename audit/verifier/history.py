"""Verifies one chain's events: hashes, signatures, referenced blobs, approvals and edits."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from pydantic_core import from_json, to_json

from audit.enums import AuditKind
from audit.verifier.estimates import check_learned_approval, checked_estimate
from audit.verifier.links import Links
from workflow.definition.graph import PATCH, Graph
from workflow.errors import Refused, Unverified
from workflow.machine import gates, moves, patches
from workflow.machine.blobs import MARKER, shared_by
from workflow.machine.budgets import TOOL
from workflow.machine.chain import INSTALLATION, EventRecord, event_hash
from workflow.machine.enums import ENDED, POLICY, Answer, Kind, Outcome, Status, StepStatus
from workflow.machine.files import listed_files
from workflow.machine.gates import changed_outside
from workflow.machine.items import Claim, ItemChanges, always_asks_again, check_changes, check_positions, items_in
from workflow.machine.lifecycle import outcome_after
from workflow.machine.manifest import Manifest
from workflow.machine.patches import Move, unpack
from workflow.machine.reasons import Code, code_of
from workflow.signing.canonical import digest_of, timestamp
from workflow.signing.envelopes import Statement, verified_statement
from workflow.signing.keys import Trusted
from workflow.signing.passkeys import PASSKEY, check_statement

# What reading data of the wrong shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
STATEMENT_TYPES: dict[str, str] = {
    Kind.GATE_VOTED: "decision",
    Kind.GATE_DECIDED: "decision",
    Kind.EFFECT_SETTLED: "reconciliation",
    Kind.BUDGET_RAISED: "budget",
    Kind.THREAD_PATCHED: "patch",
    Kind.THREAD_FORKED: "fork",
    Kind.THREAD_MOVED: "move",
    Kind.THREAD_UPGRADED: "move",
    Kind.THREAD_ERASED: "erasure",
    Kind.THREAD_EXPIRED: "tombstone",
    AuditKind.HOLD_PLACED: "hold",
    AuditKind.HOLD_RELEASED: "release",
    AuditKind.RETENTION_SET: "retention",
    AuditKind.THREADS_ERASED: "erasures",
    AuditKind.KEY_ROTATED: "rotation",
}

_DIGEST = re.compile("[0-9a-f]{64}")
_CHOSEN_BY_USERS = "settings"
_ABOUT_THE_SIGNING = {"type", "chain", "head", "at", "actor", "actor_name", "role", "authenticated"}

Data = dict[str, Any]
Read = Callable[[str], bytes]


@dataclass
class History:
    """Verifies a chain's events in order, without keeping them in memory."""

    chain: UUID
    trusted: Trusted
    seq: int = 0
    head: str = ""
    signatures: int = 0
    blobs: dict[str, int] = field(default_factory=dict)  # digest to the first event that names it
    erased: set[str] = field(default_factory=set)
    files: dict[str, str] = field(default_factory=dict)  # SHA-256 to its list of pieces, once content is checked

    def add(self, event: EventRecord) -> None:
        if event.seq != self.seq + 1:
            raise Unverified(f"event {self.seq + 1} is missing, and event {event.seq} stands in its place")
        with within(f"event {event.seq} ({event.kind})"):
            if event.hash != self._hash_of(event):
                raise Unverified("it does not match its hash, so it or its place in the chain was changed")
            statement = statement_in(event, self.head, self.trusted)
            if event.kind == Kind.THREAD_ERASED:
                self.erased.update(self.blobs)
                self.blobs.clear()
            for _, digest in references([event.data, statement]):
                if digest not in self.erased:
                    self.blobs.setdefault(digest, event.seq)
            self.follow(event, statement)
        self.seq, self.head = event.seq, event.hash
        self.signatures += statement is not None

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        """Hook for checks on an event whose hash and signature are valid."""

    def check_content(self, present: Iterable[tuple[str, bytes]], *, not_yet_named: Iterable[str] = ()) -> None:
        """Once every event is added: the blobs present must be those that are named and not erased, and their parts.

        `present` gives each digest with its checked body. A body that does not start with `MARKER` may be left empty.
        """
        bodies = {digest: body if body.startswith(MARKER) else b"" for digest, body in present}
        named = dict.fromkeys(not_yet_named, 0) | self.blobs
        needed = named | {digest: named[root] for digest, root in shared_by(named, bodies)}
        for digest in (digest for digest in needed if digest not in bodies):
            owner = f"event {needed[digest]}" if needed[digest] else "a running call"
            raise Unverified(f"blob {digest[:12]}, of {owner}, is missing, and no signed erasure covers it")
        for digest in (digest for digest in bodies if digest not in needed):
            why = "was erased, and is back" if digest in self.erased else "is named by no event"
            raise Unverified(f"blob {digest[:12]} {why}")
        self.files = listed_files(named, bodies)

    def _hash_of(self, event: EventRecord) -> str:
        return event_hash(
            chain=self.chain,
            seq=event.seq,
            kind=event.kind,
            at=event.at,
            actor=event.actor,
            actor_name=event.actor_name,
            data=event.data,
            previous=self.head,
        )


@dataclass
class Ledger:
    """The thread's state according to its events, for comparison with rows and for the report."""

    started: EventRecord
    budget: Data
    status_since: datetime
    status: str = Status.RUNNING
    cause: str = ""
    summary_ref: str | None = None  # why it ended, and its facts
    outcome: str | None = None
    restored: bool = False
    hold: EventRecord | None = None
    erasure: EventRecord | None = None
    started_steps: dict[int, Data] = field(default_factory=dict)
    steps: dict[int, Data] = field(default_factory=dict)
    calls: dict[int, Data] = field(default_factory=dict)
    deliveries: dict[int, Data] = field(default_factory=dict)
    about_effects: list[EventRecord] = field(default_factory=list)
    moves: list[EventRecord] = field(default_factory=list)
    forked: Statement | None = None
    family: UUID | None = None
    patches: dict[int, Statement] = field(default_factory=dict)  # by step

    def follow(self, event: EventRecord) -> None:
        data = event.data
        self.outcome = outcome_after(self.outcome, event)
        match event.kind:
            case Kind.STEP_STARTED | Kind.STEP_FINISHED:
                (self.started_steps if event.kind == Kind.STEP_STARTED else self.steps)[data["number"]] = data
            case Kind.CALL_FINISHED:
                self.calls[data["number"]] = data
            case kind if kind == Kind.STEP_LATE or kind.startswith("effect."):
                self.about_effects.append(event)
            case Kind.VALUE_SENT:
                self.deliveries[event.seq] = data
            case Kind.THREAD_STATUS:
                self.status, self.cause, self.status_since = data["status"], data["cause"], event.at
                self.summary_ref = data.get("summary_ref")
            case Kind.BUDGET_RAISED:
                self.budget = data["budget"]
            case Kind.THREAD_RESTORED:
                self.restored = True
            case AuditKind.HOLD_PLACED | AuditKind.HOLD_RELEASED:
                self.hold = event if event.kind == AuditKind.HOLD_PLACED else None
            case Kind.THREAD_ERASED:
                self.erasure = event

    @property
    def has_ended(self) -> bool:
        return self.status in ENDED

    def spend(self, step: int | None = None) -> dict[str, int]:
        """Totals of the finished calls of one step, or of all steps. Reused calls are excluded."""
        calls = [call for call in self.calls.values() if step in (None, call["step"]) and "reused_from" not in call]
        return {
            **{
                name: sum(call.get(name, 0) for call in calls)
                for name in ("cost_nanos", "input_tokens", "output_tokens")
            },
            "unpriced_calls": sum("cost_nanos" not in call for call in calls),
            "tool_calls": sum(call["kind"] == TOOL for call in calls),
        }


class ThreadHistory(History):
    ledger: Ledger  # from the first event on

    def __init__(self, chain: UUID, trusted: Trusted, graph: Graph, earlier: Iterable[Graph] = ()) -> None:
        """`earlier` are the graphs that the thread was moved or upgraded from."""
        super().__init__(chain, trusted)
        self.graphs = {each.fingerprint: each for each in (*earlier, graph)}
        self.gates = Gates(graph)
        self.links = Links()

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        if (event.seq == 1) != (event.kind == Kind.THREAD_STARTED):
            raise Unverified("a thread starts once, with its first event")
        if event.seq == 1:
            if event.data["fingerprint"] not in self.graphs:
                raise Unverified("the flow's stored graph is not the one that the thread started with")
            self.gates.graph = self.graphs[event.data["fingerprint"]]
            self.ledger = Ledger(event, event.data["budget"], event.at)
        if event.kind == Kind.THREAD_ERASED and (self.ledger.hold or not self.ledger.has_ended):
            raise Unverified("the thread was live or on hold")
        self.ledger.follow(event)
        self.gates.follow(event, statement)
        self.links.follow(event, self.gates.graph)
        self._follow_repair(event, statement or {})
        if event.kind in moves.KINDS:
            self._follow_move(event, statement or {})

    def _follow_repair(self, event: EventRecord, statement: Statement) -> None:
        data, ledger = event.data, self.ledger
        if event.kind in (Kind.THREAD_FORKED, Kind.FORK_STARTED):
            ledger.family = UUID(data["family"])
        if event.kind == Kind.THREAD_FORKED:
            if event.seq != 2 or statement["input_ref"] != ledger.started.data["input_ref"]:
                raise Unverified("a fork is stated once, straight after the start, and for the state of that start")
            ledger.forked = statement
        elif event.kind == Kind.THREAD_PATCHED:
            ledger.patches[statement["step"]] = statement
        elif event.kind == Kind.STEP_FINISHED and data["node"] == PATCH:
            if (signed := ledger.patches.get(data["number"])) is None or signed["patch_ref"] != data["output_ref"]:
                raise Unverified("it is a patch that no signed event states")
            self.gates.follow_patch(event, signed)

    def _follow_move(self, event: EventRecord, statement: Statement) -> None:
        move, old = Move.of(event.seq, event.data), self.gates.graph
        if move != Move.of(event.seq, statement):
            raise Unverified("its statement was signed for another move")
        if move.from_fingerprint != old.fingerprint or (new := self.graphs.get(move.fingerprint)) is None:
            raise Unverified("the flow's stored graphs are not those that it moved the thread between")
        if new.name != old.name or (old.version, new.version) != (statement["from_version"], statement["version"]):
            raise Unverified("it names another flow or version than its graphs do")
        if (event.kind == Kind.THREAD_UPGRADED) != (new.version == old.version) or new.version < old.version:
            raise Unverified("a move goes to a later version, and an upgrade stays in its own")
        self.ledger.moves.append(event)
        self.gates.follow_move(move, new)


def statement_in(event: EventRecord, previous: str, trusted: Trusted) -> Statement | None:
    """Verify that an event's statement was signed for it. `previous` is the prior hash. None if it needs none."""
    if not event.data.get("envelope"):
        if _needs_signature(event):
            raise Unverified("it has no signature")
        return None
    statement = verified_statement(event.data["envelope"], trusted)
    expected = {
        "type": STATEMENT_TYPES.get(event.kind, statement["type"]),
        "chain": str(event.chain),
        "head": previous,
        "at": timestamp(event.at),
        "actor": event.actor,
        "actor_name": event.actor_name,
        **{name: value for name, value in event.data.items() if name in statement.keys() - _ABOUT_THE_SIGNING},
    }
    if event.kind == Kind.EFFECT_SETTLED:
        # Compare these even if the event lacks them, so that removing them is detected.
        expected |= {name: event.data.get(name) for name in ("differs", "discrepancies_ref")}
    for name, value in expected.items():
        if statement.get(name) != value:
            raise Unverified(f"its statement was signed for another `{name}`")
    check_statement(statement)
    return statement


def _needs_signature(event: EventRecord) -> bool:
    nobody_decided = event.kind == Kind.GATE_DECIDED and event.data["outcome"] == Outcome.EXPIRED
    a_probe_found_it = event.kind == Kind.EFFECT_SETTLED and event.data["answer"] == Answer.PROBE
    return event.kind in STATEMENT_TYPES and not (nobody_decided or a_probe_found_it)


@dataclass
class Opening:
    event: EventRecord
    manifest: Manifest
    graph: Graph  # at the time
    is_void: bool = False  # a move or a patch has changed what it covered
    answers: list[tuple[EventRecord, Statement | None]] = field(default_factory=list)
    closing: EventRecord | None = None
    used: dict[str, str] = field(default_factory=dict)  # effect to the place of the one visit that it unlocked

    @property
    def outcome(self) -> str | None:
        """None while it is open, and once it is withdrawn."""
        return self.closing.data.get("outcome") if self.closing else None

    @property
    def items(self) -> Claim | None:
        """As signed, where its last answer rejected or edited some items."""
        statement = self.answers[-1][1] if self.answers else None
        return statement.get("items") if statement else None

    @property
    def quorums(self) -> dict[str, int]:
        """By gate, the minimum quorum for later requests, as signed with an edit. Empty if not edited."""
        statement = self.answers[-1][1] if self.outcome == Outcome.EDITED else None
        return dict(statement.get("quorums", {})) if statement else {}


@dataclass
class Gates:
    graph: Graph
    openings: dict[int, Opening] = field(default_factory=dict)
    _has_edits: bool = False
    _written_at: dict[str, int] = field(default_factory=dict)  # by field, the seq of the last step that may have set it
    _given_up: dict[int, str] = field(default_factory=dict)  # step to its tool, where later calls need a person
    _repeats: dict[int, set[int]] = field(default_factory=dict)  # a later call's step, to the steps given up on
    _lacking: dict[int, str | None] = field(default_factory=dict)  # by guarded step, the approval that it lacked
    _steps_before_move: int = 0
    _patches: list[tuple[EventRecord, set[str]]] = field(default_factory=list)  # the step's event, and its fields

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        data = event.data
        self._follow_repeats(event, statement)
        self._follow_writes(event)
        if event.kind == Kind.GATE_OPENED:
            self._open(event)
        elif event.kind in (Kind.GATE_VOTED, Kind.GATE_DECIDED, Kind.GATE_WITHDRAWN):
            self._answer(event, statement)
        elif event.kind == Kind.STEP_STARTED and self._is_guarded(data):
            self._lacking[data["number"]] = self._lack_of_approval(data)
        elif event.kind == Kind.STEP_FINISHED and self._is_guarded(data):
            lack = self._lacking.get(data["number"], "its start is not on record")
            was_stopped = data["status"] == StepStatus.FAILED and code_of(data["reason"]) == Code.DID_NOT_RUN
            if lack and not was_stopped:
                raise Unverified(f"{data['node']} ran without its approvals: {lack}")

    def follow_patch(self, step: EventRecord, statement: Statement) -> None:
        for seq in statement["voided"]:
            self.openings[seq].is_void = True
        self._patches.append((step, set(statement["fields"])))

    def _is_patched_since(self, opening: Opening, node: str, place: str) -> bool:
        """Whether a patch that the visit at `place` sees has changed a field that the approval would have to cover."""
        shown = (item.field for item in (opening.manifest.subject, *opening.manifest.evidence))
        covered = {*shown, *(self.graph.nodes[node].reads or ())}
        return any(
            step.seq > opening.event.seq
            and fields & covered
            and patches.within(place, patches.path_of(step.data["place"]))
            for step, fields in self._patches
        )

    def follow_move(self, move: Move, graph: Graph) -> None:
        if wrongly := set(move.carried) - set(moves.carried_gates(self.graph, graph, move.changed)):
            raise Unverified(f"it carries over the approvals at {min(wrongly)}, though what they cover has changed")
        for opening in self.openings.values():
            opening.is_void |= opening.manifest.gate not in move.carried
            if opening.is_void and not opening.closing:
                raise Unverified(f"it leaves the request at {opening.manifest.gate} open, and does not carry it over")
        self.graph, self._steps_before_move = graph, move.steps

    def _follow_repeats(self, event: EventRecord, statement: Statement | None) -> None:
        data = event.data
        if event.kind == Kind.EFFECT_SETTLED and statement and "tool" in statement:
            self._given_up[statement["step"]] = statement["tool"]
        elif event.kind == Kind.STEP_STARTED and data["attempt"] == 1:
            tool = self.graph.agent_effects.get(data["node"])
            if earlier := {step for step, its_tool in self._given_up.items() if its_tool == tool}:
                self._repeats[data["number"]] = earlier

    def _follow_writes(self, event: EventRecord) -> None:
        if self._has_edits and event.kind == Kind.STEP_FINISHED and event.data["status"] == StepStatus.COMPLETED:
            node = self.graph.nodes.get(event.data["node"])
            rechecks = {each.gate.recheck for each in self.graph.nodes.values() if each.gate}
            if node and not node.gate and node.name not in rechecks:
                self._written_at |= dict.fromkeys(node.writes, event.seq)

    def _open(self, event: EventRecord) -> None:
        manifest = Manifest.model_validate(event.data["manifest"])
        if digest_of(event.data["manifest"]) != event.data["digest"]:
            raise Unverified("its manifest does not match its digest")
        if (manifest.thread, manifest.fingerprint) != (str(event.chain), self.graph.fingerprint):
            raise Unverified("its manifest is of another thread or flow")
        self._check_kept_rules(manifest)
        self.openings[event.seq] = Opening(event, manifest, self.graph)

    def _check_kept_rules(self, new: Manifest) -> None:
        """Check that a request is no weaker than the edited requests before it, in its branch and its ancestors."""
        earlier = (
            each
            for each in reversed(self.openings.values())
            if patches.within(new.place, patches.path_of(each.manifest.place))
            and patches.precedes(each.manifest.place, new.place)
        )
        is_direct = True  # there are only edits between the two requests
        for opening in earlier if self._has_edits else ():
            is_same_subject = opening.manifest.subject.field == new.subject.field
            is_direct &= is_same_subject and opening.outcome == Outcome.EDITED
            # A patch also makes someone an editor, after a node has replaced the subject that was edited.
            is_replaced = self._patches and self._written_at.get(new.subject.field, 0) > opening.event.seq
            if opening.is_void or not (is_direct or (new.edited_by and not is_replaced)):
                break
            if not is_same_subject:
                continue
            if opening.quorums and (weakened := self._weakened(opening, new, is_direct=is_direct)):
                raise Unverified(f"it {weakened} the request at {opening.manifest.gate} that was edited")
            if not opening.manifest.edited_by:
                break

    def _weakened(self, edited: Opening, new: Manifest, *, is_direct: bool) -> str | None:
        old = edited.manifest
        is_same = old.gate == new.gate
        is_bound = is_same or (is_direct and gates.stands_in(self.graph, new.gate, edited=old.gate))
        if new.quorum < (old.quorum if is_bound else edited.quorums.get(new.gate, 1)):
            return "needs fewer approvals than"
        if is_bound and old.passkey and not new.passkey:
            return "drops the passkey of"
        if is_bound and self._is_independent(old) and not self._is_independent(new):
            return "drops the independence of"
        if is_same and is_direct and old.expires_at and new.expires_at and new.expires_at > old.expires_at:
            return "expires later than"
        if (
            is_bound
            and is_direct
            and old.against_policy
            and not new.against_policy
            and not self.graph.gate(old.gate).recheck
        ):
            return "drops, with no recheck, the policy's refusal of"
        return None

    def _is_independent(self, manifest: Manifest) -> bool:
        return manifest.independent or self.graph.gate(manifest.gate).independent

    def _answer(self, event: EventRecord, statement: Statement | None) -> None:
        opening = self.openings.get(event.data["opened"])
        if opening is None or opening.closing:
            raise Unverified("it answers no open request")
        if statement and statement["manifest"] != opening.event.data["digest"]:
            raise Unverified("its statement was signed for another request")
        if event.kind != Kind.GATE_WITHDRAWN:
            opening.answers.append((event, statement))
        if event.kind != Kind.GATE_VOTED:
            opening.closing = event
        if statement and ("items" in statement or "items" in event.data):
            self._check_items(opening, event, statement)
        if opening.outcome == Outcome.EDITED:
            self._has_edits = True
            if not (self.graph.gate(opening.manifest.gate).editable or opening.items):
                raise Unverified(f"{opening.manifest.gate} takes no edits")
        if opening.outcome == Outcome.APPROVED:
            self._check_quorum(opening)

    def _check_items(self, opening: Opening, event: EventRecord, statement: Statement) -> None:
        """What can be checked without content. `check_edits` checks the rest."""
        claim, manifest = statement.get("items"), opening.manifest
        if not claim or claim != event.data.get("items"):
            raise Unverified("its statement was signed for other items")
        if opening.outcome not in (Outcome.APPROVED, Outcome.EDITED):
            raise Unverified("only a final approval or an edit can change items")
        with _as_unverified():
            check_positions(self.graph, manifest.gate, claim["count"], claim["rejected"], claim["edited"])
        if opening.outcome == Outcome.APPROVED and always_asks_again(
            self.graph, manifest, has_edits=bool(claim["edited"])
        ):
            raise Unverified(f"it approves changed items, which {manifest.gate} must submit for approval again")

    def _check_quorum(self, opening: Opening) -> None:
        manifest = opening.manifest
        approvals = [each for _, each in opening.answers if each and each["outcome"] == Outcome.APPROVED]
        people = [each for each in approvals if each["actor"] != POLICY.id]
        if len(people) < len(approvals) and not self.graph.gate(manifest.gate).auto_approve_low_risk:
            raise Unverified(f"{manifest.gate} needs a person's approval")
        if len(people) < len(approvals) and manifest.given_up:
            raise Unverified(f"{manifest.gate} needs a person's approval, since an earlier call was given up on")
        if len(people) < len(approvals) and manifest.edited_by:
            raise Unverified(f"{manifest.gate} needs a person's approval, since its subject was edited")
        if len(people) < len(approvals) and self.graph.gate(manifest.gate).learn_risk:
            check_learned_approval(manifest, approvals[-1])
        if people and len({each["actor"] for each in people}) < manifest.quorum:
            raise Unverified(f"{manifest.gate} has fewer than the {manifest.quorum} approvals that it needs")
        if manifest.passkey and any(each["authenticated"] != PASSKEY for each in people):
            raise Unverified(f"{manifest.gate} needs a passkey")

    def _is_guarded(self, step: dict[str, Any]) -> bool:
        if step["number"] in self._repeats:
            return True
        if step["number"] <= self._steps_before_move:
            return step["number"] in self._lacking
        return step["node"] in self.graph.nodes and bool(self.graph.nodes[step["node"]].approval)

    def _lack_of_approval(self, step: dict[str, Any]) -> str | None:
        node, place = self.graph.nodes[step["node"]], step["place"]
        if given_up := self._repeats.get(step["number"], set()):
            node = self.graph.guarded(node)
        cited = [self.openings[seq] for seq in step["approvals"] if seq in self.openings]
        approved = {each.manifest.gate: each for each in cited if each.outcome == Outcome.APPROVED}
        if not any(approved.keys() >= set(gates) for gates in node.approval):
            return "it needs " + ", or ".join(" and ".join(gates) for gates in node.approval)
        for gate, opening in approved.items():
            if self._is_patched_since(opening, node.name, place):
                return f"the approval at {gate} was given before a patch of what it covered"
            if opening.is_void:
                return f"the approval at {gate} was given before a move that changed what it covered, or a patch"
            if not given_up.issubset(opening.manifest.given_up):
                return f"the request at {gate} did not say that an earlier call was given up on"
            if not patches.precedes(opening.manifest.place, place):
                return f"the approval at {gate} was given in another branch"
            if opening.used.setdefault(node.name, place) != place:
                return f"the approval at {gate} was used by an earlier visit"
        people = [event.actor for each in approved.values() for event, _ in each.answers if event.actor != POLICY.id]
        return "one person gave two of them" if len(set(people)) < len(people) else None


def check_edits(history: ThreadHistory, read: Read) -> None:
    """Check that each edit changed only what its gate allows, and each move and patch only what it states.

    Call after checking the blobs' digests.
    """
    for step, patch in history.ledger.patches.items():
        is_present = patch["patch_ref"] not in history.erased
        if is_present and [change.field for change in unpack(read(patch["patch_ref"]))] != patch["fields"]:
            raise Unverified(f"the patch of step {step} changes other fields than it states")
    for move in history.ledger.moves:
        if (ref := move.data["patch_ref"]) and ref not in history.erased:
            known = history.graphs[move.data["from_fingerprint"]].fields
            if unstated := {each.field for each in unpack(read(ref)) if each.field in known} - {*move.data["changed"]}:
                raise Unverified(f"event {move.seq} ({move.kind}): it changes `{min(unstated)}` without saying so")
    for opening in history.gates.openings.values():
        if (risk := opening.manifest.risk) and risk.signals_ref and risk.signals_ref not in history.erased:
            with within(f"event {opening.event.seq} ({opening.event.kind})"):
                checked_estimate(risk, read)
        graph = opening.graph
        is_limited = opening.outcome == Outcome.EDITED and graph.editable_paths(opening.manifest.gate)
        if (is_limited or opening.items) and opening.manifest.subject.ref not in history.erased:
            event, _ = opening.answers[-1]
            with within(f"event {event.seq} ({event.kind})"):
                _check_edit(graph, opening, read)


def _check_edit(graph: Graph, opening: Opening, read: Read) -> None:
    gate, subject = opening.manifest.gate, opening.manifest.subject
    _, statement = opening.answers[-1]
    assert statement and subject.ref
    changes = unpack(read(statement["patch_ref"]))
    if [change.field for change in changes] != [subject.field]:
        raise Unverified(f"its edit does not write `{subject.field}` alone")
    if claim := opening.items:
        shown, items = from_json(read(subject.ref)), ItemChanges.of(claim, read)
        with _as_unverified():
            check_changes(graph, gate, shown, items)
        if claim["count"] != len(items_in(shown)) or to_json(changes[0].value) != to_json(items.apply(shown)):
            raise Unverified(f"it writes other items to `{subject.field}` than it signed")
        return
    outside = changed_outside(graph.editable_paths(gate), from_json(read(subject.ref)), changes[0].value)
    if graph.is_tool_gate(gate) and ("tool",) in outside:
        raise Unverified(f"its edit changed the name of the tool at {gate}")
    # An edit that signed no `quorums` was made when the id of a tool call could be changed.
    if outside and (graph.gate(gate).editable_paths or "quorums" in statement):
        raise Unverified(f"its edit changed a member that {gate} does not let people edit")


@contextmanager
def _as_unverified() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Unverified(f"its changes to items are not allowed: {str(refusal).removesuffix('.')}") from None


def references(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yield the key and digest of each blob reference: a digest under `ref`, `*_ref` or `*_refs`, at any depth."""
    if isinstance(value, dict):
        for name, part in value.items():
            if name != _CHOSEN_BY_USERS and (isinstance(part, dict | list) or _names_blobs(name)):
                yield from references(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from references(part, key)
    elif isinstance(value, str) and _names_blobs(key) and _DIGEST.fullmatch(value):
        yield key, value


def _names_blobs(key: str) -> bool:
    return key == "ref" or key.endswith(("_ref", "_refs"))


def chain_name(chain: UUID) -> str:
    return "the installation's chain" if chain == INSTALLATION else f"thread {chain}"


@contextmanager
def within(place: str) -> Iterator[None]:
    """Prefix any `Unverified` raised inside with `place`. Malformed data also raises `Unverified`."""
    try:
        yield
    except Unverified as fault:
        raise Unverified(f"{place}: {fault}") from fault.__cause__
    except MALFORMED as error:
        raise Unverified(f"{place}: malformed data ({type(error).__name__})") from error
