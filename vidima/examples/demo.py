"""The accounts, sample threads and eval runs that `vidima demo` starts with."""

import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Q

from audit.evals.cases import SAVABLE_STATUSES, add_thread, cases_of, suggested_corrections
from audit.evals.checks import Judge
from audit.evals.runner import run_cases
from audit.evals.trials import SpendingCap
from audit.models import EvalCase, EvalRun
from review.accounts import actions
from review.actions import decide
from review.models import ReviewRequest
from vidima import Attachment, Budget, Model, Prompt, cancel, start
from vidima.examples import agent, payables, release, support
from vidima.examples.payables import flow as payables_flow
from vidima.examples.payables.samples import ORDERS, OTHER_IBAN, VENDORS, scan
from vidima.examples.services import client as services
from vidima.examples.support.prompts import DRAFT
from workflow.errors import Refused
from workflow.machine.enums import Actor, Outcome, PriorityName, Status
from workflow.machine.items import ItemChanges
from workflow.models import Thread
from workflow.money import NANOS_PER_DOLLAR
from workflow.web.permissions import METADATA_AUDITOR, ROLES

FLOWS = (support.__name__, agent.__name__, release.__name__, payables_flow.__name__)
COST_CENTRES = sorted({vendor.cost_centre for vendor in VENDORS.values()})
DEMO_DOMAIN = "demo.invalid"
WAIT_SECONDS = 60


@dataclass(frozen=True)
class Sample:
    key: str
    values: Mapping[str, object]
    outcome: Outcome | None = None  # the answer to its first request; without one it is left for the visitor
    comment: str = ""
    budget: Budget | None = None


TICKETS = (
    Sample("junior", {"text": "My daughter has just turned 13. Is she old enough for an account with you?"}),
    Sample("pin", {"text": "I got my PIN wrong three times at the supermarket and now it is blocked. What do I do?"}),
    Sample(
        "duplicate",
        {"text": "The bakery on Mill Lane charged me twice on Monday, $18.40 each time. Could I have one back?"},
        Outcome.APPROVED,
        "Both payments were collected, a minute apart.",
    ),
    Sample("expiry", {"text": "My card expires in March, while I will be working in Lisbon. Can I renew it early?"}),
    Sample(
        "hotel",
        {"text": "A hotel charged me twice for one night, $340 both times. Please refund the duplicate today."},
        Outcome.REJECTED,
        "The second entry is the hotel's deposit hold, and it has already been released. Nothing is owed.",
    ),
    Sample("salary", {"text": "I start a new job next month. Which details does my employer need to pay my salary?"}),
    Sample(
        "fee",
        {"text": "I think the $12 fee on my transfer to Canada is an error. Your site said it would be less."},
        Outcome.CHANGES,
        "The usual $4 fee does apply, so refund $8. Mention what an international transfer costs.",
    ),
    Sample("contactless", {"text": "I tried to tap my card on the bus this morning, but contactless did nothing."}),
    Sample("stolen", {"text": "My wallet was stolen on the train an hour ago, and my card was in it."}),
    Sample("vague", {"text": "It happened again. Same as last time. Can somebody sort it out?"}),
    Sample("thrifty", {"text": "How long does a new card take to arrive?"}, budget=Budget(usd="0.007")),
    Sample("hold", {"text": "There is an extra $1 on my statement from a parking app. What is it for?"}),
    Sample("flights", {"text": "The airline's page froze and I was charged twice for my ticket: $219.99, two times."}),
    Sample("short-cash", {"text": "I asked the ATM at the station for $100 and it only gave me $60."}),
)


DISPUTES = (
    Sample("cinema", {"customer": "mei", "text": "Did the cinema charge me twice on Friday? The till froze."}),
    Sample(
        "tram",
        {"customer": "jonas", "text": "I see the same tram fare two times on Wednesday."},
        Outcome.REJECTED,
        "These are two journeys, one in the morning and one in the evening.",
    ),
    Sample("garage", {"customer": "amara", "text": "The garage ran my card twice on Tuesday. Please put it right."}),
)


CONSTANTS = [
    {"given": "max retries", "expected": "MAX_RETRIES"},
    {"given": "  time-out, in seconds ", "expected": "TIMEOUT_IN_SECONDS"},
]
RELEASES = (
    Sample("slugify", {}),
    Sample(
        "constant-case",
        {"package": "constant_case", "version": "0.3.0", "contract": CONSTANTS},
        Outcome.APPROVED,
        "It does what the contract asks.",
    ),
)


# Each on an order that the scans in the example's folder leave free.
INVOICES = {
    "overcharged": scan("PO-1008", markup="2.50", extra="Express delivery"),
    "short-delivery": scan("PO-1015"),
    "changed-account": scan("PO-1010", iban=OTHER_IBAN),
    "new-vendor": scan("PO-1197"),
    "corrected": scan("PO-1009", extra="Fuel surcharge"),
    "cancelled": scan("PO-1012"),
}
HISTORY = [f"PO-{number}" for number in range(1020, 1150)]  # the gate learns from the first hundred
HISTORY_AT_ONCE = 10


# A change with a fault for the evals to find: it hides card numbers from the model, but also the amount of each refund.
MASKED_DRAFT = Prompt(
    DRAFT.name,
    "{% set written = message %}\n"
    '{% set message %}{% for each in written %}{{ "#" if each.isdigit() else each }}{% endfor %}{% endset %}\n'
    "{% set passages = passages[:1] %}\n" + DRAFT.template,
    version="2",
)


class DemoAccount(NamedTuple):
    role: str
    username: str
    password: str


def demo_accounts() -> list[DemoAccount]:
    """One account for each role and each cost centre, with a new password."""
    return [_demo_account(role) for role in (*ROLES, *COST_CENTRES) if role != METADATA_AUDITOR]


def _demo_account(role: str) -> DemoAccount:
    """Named for its role, unless a real person has that name: the demo never changes their password."""
    password = secrets.token_hex(8)
    for name in (role, f"demo_{role}"):
        email = f"{name}@{DEMO_DOMAIN}"
        user = actions.named(name)
        if user is None:
            actions.add_account(name, password, [role], email=email, by=Actor.command())
        elif user.email == email:
            actions.set_password(user, password, by=Actor.command())
        else:
            continue
        return DemoAccount(role, name, password)
    raise Refused(f"The names {role} and demo_{role} are taken. Give the demo a VIDIMA_HOME of its own.")


def seed(accounts: Mapping[str, str]) -> None:
    """Start the sample threads, and answer some of their requests. A second call changes nothing.

    `accounts` maps a role to a username. Workers must be running.
    """
    invoices = _start_invoices(accounts)  # they are read while the other samples run
    _start_samples(support.flow.name, TICKETS, accounts)
    _start_samples(agent.flow.name, DISPUTES, accounts)
    if not Thread.objects.filter(flow=release.flow.name).exists():
        services.hang_up_on_next_release("constant_case")  # so that an admin has an effect to reconcile
    _start_samples(release.flow.name, RELEASES, accounts)
    _decide_invoices(invoices, accounts)
    seed_evals()


def _start_invoices(accounts: Mapping[str, str]) -> dict[str, str]:
    _wait_until(lambda: (payables.folder() / "erp.url").exists())
    if not Thread.objects.filter(flow=payables_flow.flow.name).exists():
        (payables.folder() / "inbox" / "from-the-post.pdf").write_bytes(scan("PO-1013"))
    return {name: _start_invoice(name, data, accounts, "normal") for name, data in INVOICES.items()}


def _decide_invoices(threads: Mapping[str, str], accounts: Mapping[str, str]) -> None:
    _wait_for(list(threads.values()))
    for request in ReviewRequest.objects.waiting().filter(thread_id=threads["corrected"], gate="review"):
        _approve(request, accounts, reject=[3], comment="We agreed to no surcharge.")
    if ReviewRequest.objects.waiting().filter(thread_id=threads["cancelled"]).exists():
        cancel(threads["cancelled"], reason="The vendor has withdrawn it.", by=accounts["operator"])
    _wait_for(list(threads.values()))


def seed_history(accounts: Mapping[str, str]) -> None:
    """Decide enough invoices for the gate to learn its risk. With a real model, which costs money, start none."""
    for first in range(0, 0 if Model.configured() else len(HISTORY), HISTORY_AT_ONCE):
        group = HISTORY[first : first + HISTORY_AT_ONCE]
        orders = {_start_invoice(order, scan(order), accounts, "low"): ORDERS[order] for order in group}
        _wait_for(list(orders))
        for request in ReviewRequest.objects.waiting().filter(thread_id__in=orders):
            lines = orders[str(request.thread_id)].lines
            short = [at for at, line in enumerate(lines) if line.delivered < line.quantity]
            _approve(request, accounts, reject=short, comment="Not all of it was delivered." if short else "")


def _start_invoice(name: str, data: bytes, accounts: Mapping[str, str], priority: PriorityName) -> str:
    values = {"scan": Attachment.of(data, "application/pdf", name=f"{name}.pdf")}
    return start(payables_flow.flow.name, values, key=f"sample:{name}", by=accounts["operator"], priority=priority)


def _approve(request: ReviewRequest, accounts: Mapping[str, str], *, reject: Sequence[int], comment: str) -> None:
    with suppress(Refused):  # a visitor decided first, or a real model read other lines
        _answer(request, accounts, Outcome.APPROVED, comment, ItemChanges(rejected=reject))


def _answer(
    request: ReviewRequest,
    accounts: Mapping[str, str],
    outcome: Outcome,
    comment: str,
    items: ItemChanges | None = None,
) -> None:
    decide(
        request,
        by=User.objects.get(username=accounts[request.role]),
        outcome=outcome,
        manifest_digest=request.manifest_digest,
        comment=comment,
        authenticated="demo",  # nobody signed in, and the signed statement must not say that they did
        items=items,
    )


def seed_evals() -> None:
    """Save the tickets as cases and compare two prompts on them. With a real model, which costs money, run none."""
    if EvalCase.objects.exists() or EvalRun.objects.exists():
        return
    by = Actor.command()
    corrected = set(suggested_corrections().values_list("thread_id", flat=True))
    threads = Thread.objects.filter(flow=support.flow.name, status__in=SAVABLE_STATUSES, erased_at=None)
    for thread in threads.order_by("created_at")[:50]:
        add_thread(thread.id, by=by, correction=thread.id in corrected)
    if (cases := cases_of(support.flow.name)) and not Model.configured():
        for label, prompts in (("Today's prompt", {}), ("Mask digits, send one article", {DRAFT.name: MASKED_DRAFT})):
            judge = Judge(support.flow, SpendingCap(NANOS_PER_DOLLAR), live=True, prompts=prompts)
            run_cases(judge, cases, by=by, label=label)


def _start_samples(flow: str, samples: Sequence[Sample], accounts: Mapping[str, str]) -> None:
    threads = [
        start(flow, sample.values, key=f"sample:{sample.key}", by=accounts["operator"], budget=sample.budget)
        for sample in samples
    ]
    _wait_for(threads)
    for sample, thread in zip(samples, threads, strict=True):
        request = ReviewRequest.objects.filter(thread_id=thread).order_by("seq").first()
        if sample.outcome and request and request.is_open:
            _answer(request, accounts, sample.outcome, sample.comment)
    _wait_for(threads)


def _wait_for(threads: Sequence[str]) -> None:
    running = Thread.objects.filter(Q(id__in=threads) | Q(parent_id__in=threads), status=Status.RUNNING)
    _wait_until(lambda: not running.exists())


def _wait_until(is_done: Callable[[], bool]) -> None:
    """Returns after `WAIT_SECONDS` at the latest, so that a slow model does not stop the demo."""
    deadline = time.monotonic() + WAIT_SECONDS
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.1)
