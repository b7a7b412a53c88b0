"""From a case to a verdict."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from pydantic import BaseModel

from audit.evals.case import Case
from audit.evals.checks import BUILT_IN, Check
from audit.evals.grading import Grader
from audit.evals.live import DidNotRun, Purse
from audit.evals.shapes import policies_in
from audit.evals.trial import Trial, try_case
from workflow.calls.prompts import Prompt
from workflow.calls.secrets import scrub
from workflow.definition.flow import Flow
from workflow.rules import places
from workflow.rules.patches import Verb
from workflow.rules.spending import MODEL
from workflow.signing.canonical import sha256

STAND_IN = "(stand-in)"


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    ERROR = "error"


class Finding(BaseModel):
    check: str
    verdict: Verdict
    message: str
    labelled_by: str = ""  # the model, where a grader made this

    def __str__(self) -> str:
        labelled = f" (model-labelled, by {self.labelled_by})" if self.labelled_by else ""
        return f"{self.check.replace('_', ' ')}{labelled}: {self.message}"


class Details(BaseModel):
    """The content of a result, which erasure takes away."""

    format: Literal[1] = 1
    case_digest: str = ""
    gist: str = ""
    findings: list[Finding] = []
    drafts: dict[str, Any] = {}  # the subjects of the flow's gates, and its facts
    outputs: dict[str, Any] | None = None  # by field, all that the thread wrote; None where that was not recorded


@dataclass(frozen=True)
class Judgement:
    details: Details
    trial: Trial | None = None
    versions: frozenset[tuple[str, str]] = frozenset()

    @property
    def verdict(self) -> Verdict:
        found = {finding.verdict for finding in self.details.findings}
        return next((each for each in (Verdict.ERROR, Verdict.FAILED) if each in found), Verdict.PASSED)


@dataclass(frozen=True)
class Judge:
    flow: Flow[Any]
    purse: Purse
    live: bool = False
    prompts: Mapping[str, Prompt] = field(default_factory=dict)
    checks: Sequence[Check | Grader] = ()

    def judge(self, case: Case) -> Judgement:
        details = Details(case_digest=sha256(case.as_line().encode()), gist=case.gist)
        try:
            if self.purse.closed_because:
                raise DidNotRun(self.purse.closed_because)
            trial = try_case(self.flow, case, self.purse, live=self.live, prompts=self.prompts)
        except DidNotRun as error:
            details.findings = [not_run(str(error))]
            return Judgement(details)
        details.findings = [found for each in (*BUILT_IN, *self.checks) if (found := self._apply(each, trial))]
        shown = (*(node.gate.subject for node in self.flow.graph.nodes.values() if node.gate), *self.flow.facts)
        details.drafts = {name: trial.values[name] for name in shown if name in trial.values}
        details.outputs = _outputs(trial)
        return Judgement(details, trial, frozenset(self._versions(trial, details.findings)))

    def _apply(self, check: Check | Grader, trial: Trial) -> Finding | None:
        try:
            if isinstance(check, Check):
                wrong = check(trial)
                return Finding(check=check.name, verdict=Verdict.FAILED, message=wrong) if wrong else None
            grade = check.grade(trial, self.purse)
        except Exception as error:
            why = str(error) if isinstance(error, DidNotRun) else f"it raised {type(error).__name__}: {error}"
            return Finding(check=check.name, verdict=Verdict.ERROR, message=scrub(why))
        verdict = Verdict.PASSED if grade.passed else Verdict.FAILED
        return Finding(check=check.name, verdict=verdict, message=grade.reason, labelled_by=check.model.name)

    def _versions(self, trial: Trial, findings: list[Finding]) -> Iterator[tuple[str, str]]:
        """Each with a digest of its source, so that an edit without a new version shows."""
        yield "flow", f"{self.flow.version} ({self.flow.graph.fingerprint[:8]})"
        yield from ((f"node {node.name}", node.source_digest[:8]) for node in self.flow.nodes.values() if node.body)
        yield from (("policy", str(policy["version"])) for policy in policies_in(trial.values))
        for call in trial.transcript.calls.values():
            yield (
                f"{'prompt' if call.kind == MODEL else 'tool'} {call.name}",
                f"{call.version} ({call.source_digest[:8]})",
            )
            if call.kind == MODEL:
                name = call.model if self.live else f"{call.answered_by or call.model}, recorded"
                yield f"model for {call.name}", f"{name} {STAND_IN}" if call.stand_in and self.live else name
        models = {finding.check: finding.labelled_by for finding in findings if finding.labelled_by}
        for grader in (each for each in self.checks if isinstance(each, Grader) and each.name in models):
            yield f"grader {grader.name}", f"{models[grader.name]} ({sha256(grader.criterion.encode())[:8]})"


def _outputs(trial: Trial) -> dict[str, Any]:
    """The final state, but for the inputs. Branches take their `Local` values with them, so those are listed too."""
    outputs = {name: value for name, value in trial.transcript.values().items() if name not in trial.flow.graph.inputs}
    visits = trial.transcript.visits()
    for place in sorted(visits, key=places.order):
        for verb, name, value in trial.transcript.changes(visits[place]):
            if verb == Verb.SET_LOCAL and places.path_of(place) != places.ROOT:
                outputs.setdefault(f"{name} in branches", []).append(value)
    return outputs


def not_run(why: str) -> Finding:
    return Finding(check="not_run", verdict=Verdict.ERROR, message=why)
