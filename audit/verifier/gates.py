"""Requests and their answers as the events tell them, and whether each guarded effect had its approvals."""

from dataclasses import dataclass, field
from typing import Any

from workflow.definition.graph import Graph
from workflow.errors import Unverified
from workflow.rules import edits, places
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

    @property
    def quorums(self) -> dict[str, int]:
        """By gate, the least that later requests may ask, as an edit of this one signed it. Else empty."""
        statement = self.answers[-1][1] if self.outcome == Outcome.EDITED else None
        return dict(statement.get("quorums", {})) if statement else {}


@dataclass
class Gates:
    graph: Graph
    openings: dict[int, Opening] = field(default_factory=dict)
    _has_edits: bool = False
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
        self._check_kept_rules(manifest)
        self.openings[event.seq] = Opening(event, manifest)

    def _check_kept_rules(self, new: Manifest) -> None:
        """Against the edited requests that led to it, in its own branch and those that it split from."""
        earlier = (
            each
            for each in reversed(self.openings.values())
            if places.within(new.place, places.path_of(each.manifest.place))
            and places.precedes(each.manifest.place, new.place)
        )
        is_direct = True  # nothing but edits lies between the two
        for opening in earlier if self._has_edits else ():
            is_same_subject = opening.manifest.subject.field == new.subject.field
            is_direct &= is_same_subject and opening.outcome == Outcome.EDITED
            if not (is_direct or new.edited_by):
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
        is_bound = is_same or (is_direct and edits.stands_in(self.graph, new.gate, edited=old.gate))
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
        if opening.outcome == Outcome.EDITED:
            self._has_edits = True
            if not self.graph.gate(opening.manifest.gate).editable:
                raise Unverified(f"{opening.manifest.gate} takes no edits")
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
        if len(people) < len(approvals) and manifest.edited_by:
            raise Unverified(f"{manifest.gate} needs a person's approval, since its subject was edited")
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
