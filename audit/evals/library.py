"""The cases that the installation keeps. Pages and commands both come here."""

from collections.abc import Sequence
from uuid import UUID

from django.db import IntegrityError, transaction
from django.db.models import Exists, OuterRef, QuerySet
from pydantic import ValidationError

from audit.evals.case import Case
from audit.evals.erasure import is_erased
from audit.evals.from_threads import CORRECTIONS, case_from
from audit.models import EvalCase
from audit.replay.reading import damaged, transcript_of
from review.models import Request
from workflow.definition.codec import problems_in
from workflow.definition.loading import flow_with
from workflow.engine import clock
from workflow.engine.changing import installation_chain
from workflow.engine.definitions import graph_with
from workflow.errors import Refused, Unverified
from workflow.rules.actors import Actor

CASES_ADDED, CASE_REMOVED, CASES_EXPORTED = "eval.cases_added", "eval.case_removed", "eval.cases_exported"


@transaction.atomic
def add_thread(thread_id: UUID | str, *, by: Actor, correction: bool = False, name: str | None = None) -> EvalCase:
    """The thread stays locked until its case is stored, so that no erasure can slip between the two."""
    transcript = transcript_of(thread_id)
    thread = transcript.thread
    code = flow_with(thread.definition_id)
    name = name if name is not None else f"{'correction' if correction else 'thread'}-{str(thread.id)[:8]}"
    graph = graph_with(thread.definition_id)
    budget = code.budget if code else None
    try:
        case = case_from(transcript, graph, name=name, usual_budget=budget, correction=correction)
    except Unverified as fault:
        raise damaged(thread.id, fault) from None
    except ValidationError as error:
        raise Refused(f"The case was refused: {problems_in(error)}.") from None
    return add_cases(thread.flow, [case], by=by)[0]


@transaction.atomic
def add_cases(flow: str, cases: Sequence[Case], *, by: Actor, replace: bool = False) -> list[EvalCase]:
    for thread_id in sorted({case.thread for case in cases if case.thread}):
        if is_erased(thread_id, lock=True):
            raise Refused(f"No case was added: one is from thread {thread_id}, whose content was erased.")
    rows = []
    for case in cases:
        if replace:
            EvalCase.objects.filter(flow=flow, name=case.name).delete()
        row = EvalCase(flow=flow, name=case.name, thread_id=case.thread, line=case.as_line(), by_name=str(by))
        row.is_correction = bool(case.expect.not_state)
        row.added_at = clock.now()
        try:
            row.save()
        except IntegrityError:
            raise Refused(f"{flow} already has a case called {case.name}.") from None
        rows.append(row)
    _record(CASES_ADDED, by, flow, rows)
    return rows


@transaction.atomic
def remove_case(row: EvalCase, *, by: Actor) -> None:
    """Its results stay with their runs."""
    row.delete()
    _record(CASE_REMOVED, by, row.flow, [row])


def cases_of(flow: str) -> list[Case]:
    return [Case.model_validate_json(row.line) for row in EvalCase.objects.filter(flow=flow).order_by("id")]


def export_cases(flow: str, *, by: Actor) -> list[str]:
    """A file is out of erasure's reach, so the record says which threads went into it."""
    rows = list(EvalCase.objects.filter(flow=flow).order_by("id"))
    if not rows:
        raise Refused(f"{flow} has no cases.")
    _record(CASES_EXPORTED, by, flow, rows)
    return [row.line for row in rows]


def offered() -> QuerySet[Request]:
    """For each thread of which no correction has been made a case, the first request that was rejected or edited."""
    corrected = Request.objects.filter(status__in=CORRECTIONS)
    earlier = corrected.filter(thread_id=OuterRef("thread_id"), seq__lt=OuterRef("seq"))
    taken = EvalCase.objects.filter(thread_id=OuterRef("thread_id"), is_correction=True)
    return corrected.filter(~Exists(earlier), ~Exists(taken), thread__erased_at=None)


def _record(kind: str, by: Actor, flow: str, rows: Sequence[EvalCase]) -> None:
    threads = sorted({str(row.thread_id) for row in rows if row.thread_id})
    with installation_chain() as chain:
        chain.append(kind, by, {"flow": flow, "cases": len(rows), "threads": threads})
