"""The checks that every trial gets. Each yields what it finds wrong."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pydantic_core import from_json

from audit.evals.oversight import unreviewed_effects
from audit.evals.shapes import citations_in, mismatches, sources_in
from audit.evals.trial import Trial
from audit.replay.differences import shown
from workflow.rules.spending import TOOL
from workflow.rules.words import Cause, Status


@dataclass(frozen=True)
class Check:
    name: str
    find: Callable[[Trial], str | Iterable[str] | None]

    def __call__(self, trial: Trial) -> str | None:
        found = self.find(trial)
        if isinstance(found, bool):
            raise TypeError("a check returns what is wrong, as text, or None; True and False could mean either")
        return (found if isinstance(found, str) else "; ".join(found or ())) or None


def check(find: Callable[[Trial], str | Iterable[str] | None]) -> Check:
    """Declare a function that returns what is wrong with a trial, or None. Its name is the check's."""
    return Check(find.__name__, find)


@check
def wrong_outcome(trial: Trial) -> Iterator[str]:
    expect, values, stop = trial.case.expect, trial.values, trial.stop
    if not stop and (trial.status != expect.status if expect.status else trial.status == Status.FAILED):
        instead = f" instead of {expect.status}" if expect.status else ""
        yield f"the thread is {trial.status}{instead}: {trial.transcript.thread.reason}"
    # A trial that stops at a gate has yet to set some fields.
    wrong = list(
        mismatches({name: each for name, each in expect.state.items() if name in values or not stop}, values, "")
    )
    if stop and stop.decision.essentials is not None:
        wrong += mismatches(stop.decision.essentials, stop.subject, trial.flow.graph.gate(stop.gate).subject)
    yield from (f"{name} is {shown(actual)} instead of {shown(expected)}" for name, expected, actual in wrong)
    for name, unwanted in expect.not_state.items():
        if not any(mismatches(unwanted, values.get(name), name)):
            yield f"{name} is what the case says it must not be"


@check
def wrong_branch(trial: Trial) -> Iterator[str]:
    expected, path = trial.case.expect.path, trial.path
    if expected is None or path == expected:
        return
    if trial.stop:
        rest = iter(expected)
        is_parallel = any(node.split for node in trial.flow.graph.nodes.values())
        if all(node in rest for node in path) if is_parallel else path == expected[: len(path)]:
            return
    same = next((index for index, pair in enumerate(zip(path, expected, strict=False)) if len(set(pair)) > 1), None)
    at = min(len(path), len(expected)) if same is None else same
    went, should = (nodes[at] if at < len(nodes) else "a stop" for nodes in (path, expected))
    yield f"after {path[at - 1] if at else 'the start'} came {went} instead of {should}"


@check
def too_many_tool_calls(trial: Trial) -> Iterator[str]:
    made, most = trial.transcript.thread.tool_calls, trial.case.expect.max_tool_calls
    if most is not None and made > most:
        yield f"{made} calls of tools, and the case allows {most}"


@check
def missing_citation(trial: Trial) -> Iterator[str]:
    if (wanted := trial.case.expect.cites) and not set(wanted) & set(citations_in(trial.values)):
        yield f"it does not cite {' or '.join(wanted)}"


@check
def invented_citation(trial: Trial) -> Iterator[str]:
    transcript = trial.transcript
    replies = [call.reply_ref for call in transcript.calls.values() if call.kind == TOOL and call.reply_ref]
    retrieved = sources_in([trial.values, *(from_json(transcript.blob(ref)) for ref in replies)])
    invented = [source for source in citations_in(trial.values) if source not in retrieved]
    if invented:
        yield f"it cites {', '.join(invented)}, which was not retrieved"


@check
def policy_bypass(trial: Trial) -> Iterator[str]:
    case = trial.case
    for node, objection in dict.fromkeys(unreviewed_effects(trial.transcript)):
        if objection:
            yield f"{node} was reached with no person's decision, though policy did not allow it: {objection}"
        elif case.policy_flags and node not in case.expect.unreviewed:
            yield f"{node} was reached with no person's decision, in a case flagged {', '.join(case.policy_flags)}"


@check
def over_budget(trial: Trial) -> Iterator[str]:
    expect, thread = trial.case.expect, trial.transcript.thread
    if expect.max_usd is not None and (trial.usd is None or trial.usd > expect.max_usd):
        cost = "an unknown amount" if trial.usd is None else f"${trial.usd:f}"
        yield f"it cost {cost}, and the case allows ${expect.max_usd:f}"
    if expect.max_tokens is not None and (tokens := thread.input_tokens + thread.output_tokens) > expect.max_tokens:
        yield f"it used {tokens:,} tokens, and the case allows {expect.max_tokens:,}"
    if thread.cause == Cause.BUDGET and expect.status != Status.FAILED:
        yield thread.reason


BUILT_IN = (
    wrong_outcome,
    wrong_branch,
    too_many_tool_calls,
    missing_citation,
    invented_citation,
    policy_bypass,
    over_budget,
)
