"""Two eval runs of the support example, so that the demo has a comparison to show."""

from audit.evals.cases import SAVABLE_STATUSES, add_thread, cases_of, suggested_corrections
from audit.evals.checks import Judge
from audit.evals.runner import run_cases
from audit.evals.trials import SpendingCap
from audit.models import EvalCase, EvalRun
from vidima import Model, Prompt
from vidima.examples.support import flow
from vidima.examples.support.prompts import DRAFT
from workflow.machine.enums import Actor
from workflow.models import Thread
from workflow.money import NANOS_PER_DOLLAR

# It sounds harmless, keeps card numbers from the model, and saves tokens. It also hides the amount of every refund.
MASKED_DRAFT = Prompt(
    DRAFT.name,
    "{% set written = message %}\n"
    '{% set message %}{% for each in written %}{{ "#" if each.isdigit() else each }}{% endfor %}{% endset %}\n'
    "{% set passages = passages[:1] %}\n" + DRAFT.template,
    version="2",
)


def seed() -> None:
    """With a real model the cases are made and no run is, since nobody has agreed to pay for one."""
    if EvalCase.objects.exists() or EvalRun.objects.exists():
        return
    by = Actor.command()
    corrected = set(suggested_corrections().values_list("thread_id", flat=True))
    for thread in Thread.objects.filter(flow=flow.name, status__in=SAVABLE_STATUSES, erased_at=None).order_by(
        "created_at"
    )[:50]:
        add_thread(thread.id, by=by, correction=thread.id in corrected)
    if (cases := cases_of(flow.name)) and not Model.configured():
        for label, prompts in (("Today's prompt", {}), ("Mask digits, send one article", {DRAFT.name: MASKED_DRAFT})):
            run_cases(Judge(flow, SpendingCap(NANOS_PER_DOLLAR), live=True, prompts=prompts), cases, by=by, label=label)
