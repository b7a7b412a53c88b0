"""Requests and their answers as the events tell them, and whether each guarded effect had its approvals."""

from dataclasses import dataclass, field
from typing import Any

from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.rules import places
from workflow.rules.actors import POLICY
from workflow.rules.manifest import Manifest
from workflow.rules.records import EventRecord
from workflow.rules.words import Kind, Outcome, StepStatus
from workflow.signing.canonical import digest_of
from workflow.signing.envelopes import Statement
from workflow.signing.passkeys import PASSKEY

STOPPED_BY_THE_ENGINE = "did not run"


@dataclass
class Opening:
    event: EventRecord
    manifest: Manifest
    answers: list[tuple[EventRecord, Statement | None]] = field(default_factory=list)
    closing: EventRecord | None = None
    used: dict[str, str] = field(default_factory=dict)  # effect to the place of the one visit that it unlocked

    @property
    def outcome(self) -> str | None:
        """None while it is open, and once it is withdrawn."""
        return self.closing.data.get("outcome") if self.closing else None


@dataclass
class Gates:
    graph: Graph
    openings: dict[int, Opening] = field(default_factory=dict)
    _given_up: dict[int, str] = field(default_factory=dict)  # step to its tool, where later calls need a person
    _repeats: dict[int, set[int]] = field(default_factory=dict)  # each such later call's step, to the steps before it
    _lacking: dict[int, str | None] = field(default_factory=dict)  # for each guarded step, what it started without

    def follow(self, event: EventRecord, statement: Statement | None) -> None:
        data = event.data
        self._follow_repeats(event, statement)
        if event.kind == Kind.GATE_OPENED:
            self._open(event)
        elif event.kind in (Kind.GATE_VOTED, Kind.GATE_DECIDED, Kind.GATE_WITHDRAWN):
            self._answer(event, statement)
        elif event.kind == Kind.STEP_STARTED and self._is_guarded(data):
            self._lacking[data["number"]] = self._lack_of_approval(data)
        elif event.kind == Kind.STEP_FINISHED and self._is_guarded(data):
            lack = self._lacking.get(data["number"], "its start is not on record")
            was_stopped = data["status"] == StepStatus.FAILED and data["reason"].startswith(STOPPED_BY_THE_ENGINE)
            if lack and not was_stopped:
                raise Unverified(f"{data['node']} ran without its approvals: {lack}")

    def _follow_repeats(self, event: EventRecord, statement: Statement | None) -> None:
        data = event.data
        if event.kind == Kind.EFFECT_SETTLED and statement and "tool" in statement:
            self._given_up[statement["step"]] = statement["tool"]
        elif event.kind == Kind.STEP_STARTED and data["attempt"] == 1:
            tool = self.graph.agent_effects.get(data["node"])
            if earlier := {step for step, its_tool in self._given_up.items() if its_tool == tool}:
                self._repeats[data["number"]] = earlier

    def _open(self, event: EventRecord) -> None:
        manifest = Manifest.model_validate(event.data["manifest"])
        if digest_of(event.data["manifest"]) != event.data["digest"]:
            raise Unverified("its manifest does not match its digest")
        if (manifest.thread, manifest.fingerprint) != (str(event.chain), self.graph.fingerprint):
            raise Unverified("its manifest is of another thread or flow")
        self.openings[event.seq] = Opening(event, manifest)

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
        if opening.outcome == Outcome.APPROVED:
            self._check_quorum(opening)

    def _check_quorum(self, opening: Opening) -> None:
        manifest = opening.manifest
        approvals = [each for _, each in opening.answers if each and each["outcome"] == Outcome.APPROVED]
        people = [each for each in approvals if each["actor"] != POLICY.id]
        if len(people) < len(approvals) and not self.graph.gate(manifest.gate).auto_approve_low_risk:
            raise Unverified(f"{manifest.gate} needs a person's approval")
        if len(people) < len(approvals) and manifest.given_up:
            raise Unverified(f"{manifest.gate} needs a person's approval, since an earlier call was given up on")
        if people and len({each["actor"] for each in people}) < manifest.quorum:
            raise Unverified(f"{manifest.gate} has fewer than the {manifest.quorum} approvals that it needs")
        if manifest.passkey and any(each["authenticated"] != PASSKEY for each in people):
            raise Unverified(f"{manifest.gate} needs a passkey")

    def _is_guarded(self, step: dict[str, Any]) -> bool:
        if step["number"] in self._repeats:
            return True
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
            if not given_up.issubset(opening.manifest.given_up):
                return f"the request at {gate} did not say that an earlier call was given up on"
            if not places.precedes(opening.manifest.place, place):
                return f"the approval at {gate} was given in another branch"
            if opening.used.setdefault(node.name, place) != place:
                return f"the approval at {gate} was used by an earlier visit"
        people = [event.actor for each in approved.values() for event, _ in each.answers if event.actor != POLICY.id]
        return "one person gave two of them" if len(set(people)) < len(people) else None
