"""Runs a set of eval cases, and stores each result as it finishes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product

from django.db import transaction

from audit.evals.cases import Case, checked_name, is_erased
from audit.evals.checks import Details, Judge, Judgement, Verdict, not_run
from audit.models import EvalResult, EvalRun
from workflow.errors import Refused
from workflow.machine.enums import Actor
from workflow.store import clock

_ERASED = Judgement(Details(findings=[not_run("its thread was erased; take the case out of its file")]))


def run_cases(
    judge: Judge,
    cases: Sequence[Case],
    *,
    by: Actor,
    label: str = "",
    repeats: int = 1,
    on_result: Callable[[EvalResult], object] = lambda result: None,
) -> EvalRun:
    """Run all cases once for each repeat, so that a run stopped by the cap has covered the cases evenly."""
    flow = judge.flow
    if not cases:
        raise Refused(f"There are no cases for {flow.name}, and an empty set does not pass. See `vidima case --help`.")
    try:
        label = label and checked_name(label)
    except ValueError as error:
        raise Refused(f"The label was refused: {error}.") from None
    run = EvalRun.objects.create(
        flow=flow.name,
        label=label,
        live=judge.live,
        repeats=repeats,
        trials=len(cases) * repeats,
        cap_nanos=judge.cap.cap_nanos,
        by_name=str(by),
        started_at=clock.now(),
    )
    versions: defaultdict[str, set[str]] = defaultdict(set)
    for repeat, case in product(range(1, repeats + 1), cases):
        judgement = _ERASED if is_erased(case.thread) else judge.judge(case)
        for name, version in judgement.versions:
            versions[name].add(version)
        run.versions = {name: ", ".join(sorted(versions[name])) for name in sorted(versions)}
        run.spent_nanos = judge.cap.spent_nanos
        on_result(_store(run, case, repeat, judgement))
    if unused := [name for name in judge.prompts if f"prompt {name}" not in versions and not run.errors]:
        run.problem = f"No case asked the prompt {', '.join(unused)}, so the run says nothing of its new text."
    run.finished_at = clock.now()
    run.save()
    return run


@transaction.atomic
def _store(run: EvalRun, case: Case, repeat: int, judgement: Judgement) -> EvalResult:
    # Lock the thread: an erasure is then either seen here, or runs later and erases this result.
    if is_erased(case.thread, lock=True):
        judgement = _ERASED
    trial = judgement.trial
    spent = trial.transcript.thread if trial else None
    run.passed += judgement.verdict == Verdict.PASSED
    run.failed += judgement.verdict == Verdict.FAILED
    run.errors += judgement.verdict == Verdict.ERROR
    run.save()
    return run.results.create(
        name=case.name,
        thread_id=case.thread,
        repeat=repeat,
        verdict=judgement.verdict,
        status=trial.status if trial else "",
        stopped_at=trial.stop.gate if trial and trial.stop else "",
        path=trial.path if trial else [],
        cost_nanos=spent.cost_nanos if spent and not spent.unpriced_calls else None,
        details=judgement.details.model_dump(mode="json"),
    )
