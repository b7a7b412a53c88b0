"""Reads an invoice, reserves its amount, checks it against its order, and pays the lines that are approved."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel

from vidima import (
    CANCEL,
    END,
    START,
    Agent,
    AgentState,
    Approved,
    Attachment,
    Budget,
    Choice,
    Context,
    Fatal,
    Flow,
    Gate,
    Input,
    Limit,
    Node,
    Patch,
    PolicyResult,
    Replace,
    Risk,
    State,
    start,
)

from . import folder, ledger, reader, vendor
from .reader import Invoice, Line, Reading


class Reservation(BaseModel):
    """The ledger's answer. A scan can mislead a model, so the reviewers and the limit come from here."""

    cost_centre: str
    ordered_usd: Decimal
    iban_on_file: str | None
    was_released: bool  # an earlier invoice for this order was rejected or cancelled


class Payable(AgentState):
    scan: Input[Attachment] = Input(help="The invoice, as a PDF.")
    invoice: Replace[Invoice]
    vendor: Replace[str]
    lines: Replace[list[Line]]
    reservation: Replace[Reservation]
    policy: Replace[PolicyResult]
    paid_usd: Replace[Decimal]


def unpack(answer: Reading | str) -> Patch:
    if isinstance(answer, str):  # why it could not be read
        raise Fatal(answer)
    invoice = answer.invoice
    return Payable.invoice.set(invoice) | Payable.vendor.set(invoice.vendor) | Payable.lines.set(answer.lines)


def total(lines: Sequence[Line]) -> Decimal:
    return sum((line.amount_usd for line in lines), Decimal(0))


def verdict(found: Sequence[str], otherwise: str) -> PolicyResult:
    return PolicyResult(allowed=not found, reason=" ".join(found) or otherwise, version="1")


def problems(p: Payable) -> Iterator[str]:
    """Any one of these sends the invoice to a person, however routine it looks."""
    if (excess := total(p.lines) - p.reservation.ordered_usd) > 0:
        yield f"The invoice exceeds its order by ${excess:,}."
    for item, ordered_usd in {line.item: line.ordered_usd for line in p.lines}.items():
        if (over := total([line for line in p.lines if line.item == item]) - ordered_usd) > 0:
            yield f"{item} is ${over:,} over."
    if total(p.lines) != p.invoice.due_usd:
        yield f"The lines come to ${total(p.lines):,}, but the invoice asks for ${p.invoice.due_usd:,}."
    if p.reservation.was_released:
        yield "An earlier invoice for this order was rejected or cancelled."
    if p.reservation.iban_on_file not in (None, p.invoice.iban):
        yield "It is to be paid to a new bank account."


def risk(p: Payable) -> Risk:
    """`p_error` is a cautious guess. After 100 decisions the gate uses what it has learned from the signals."""
    return Risk(p_error=0.25, harm_usd=total(p.lines), review_usd="15", signals={"vendor": p.vendor})


def find_payment(p: Payable, ctx: Context) -> Patch | None:
    """After a crash, the ledger can show that the payment was made."""
    paid = ledger.request("find_payment", vendor=p.vendor, reference=ctx.key)
    return Payable.paid_usd.set(Decimal(paid)) if paid else None


def declare(flow: Flow[Payable]) -> tuple[Node, Gate[list[Line]]]:
    """All that both versions share. Each wires `match` to `review` in its own way."""
    read = Agent(
        flow,
        "read",
        reader.TASK,
        attachments=lambda p: [p.scan],
        answer=unpack,
        writes=[Payable.invoice, Payable.vendor, Payable.lines],
        pydantic_agent=reader.agent,
        model=lambda p, ctx: reader.model(),
        max_turns=4,
    )
    read.recorded("get_order")

    @flow.idempotent(reads=[Payable.vendor], limits=ledger.LIMITS)
    def release(p: Payable, ctx: Context) -> Patch:
        """Release the reservation, so that the order can be invoiced again."""
        ledger.request("release", vendor=p.vendor, key=ctx.original_key)
        return Patch()

    @flow.idempotent(writes=[Payable.reservation], undo=release, limits=ledger.LIMITS)
    def reserve(p: Payable, ctx: Context) -> Patch:
        """Reserve the invoice's amount against its order. The ledger refuses a second invoice for one order."""
        answer = ledger.request("reserve", vendor=p.vendor, order=p.invoice.order, usd=total(p.lines), key=ctx.key)
        return Payable.reservation.set(Reservation.model_validate(answer))

    check_vendor = flow.call(
        "check_vendor",
        vendor.flow,
        inputs=lambda p: {
            "scan": p.scan,
            "vendor": p.vendor,
            "iban": p.invoice.iban,
            "iban_on_file": p.reservation.iban_on_file,
        },
    )

    @flow.pure(writes=[Payable.policy])
    def match(p: Payable, ctx: Context) -> Patch:
        return Payable.policy.set(verdict([*problems(p)], "Each line is within its order."))

    @flow.route(reserve, known=match, new=check_vendor)
    def by_vendor(p: Payable, ctx: Context) -> Choice:
        if p.invoice.iban == p.reservation.iban_on_file:
            return Choice("known", because="The vendor and its bank account are on file.")
        return Choice("new", because="The ledger does not have this vendor with this bank account.")

    review = flow.gate(
        "review",
        subject=Payable.lines,
        evidence=[Payable.policy, Payable.invoice, Payable.vendor],
        title=lambda p: f"{p.vendor}, invoice {p.invoice.number}",
        role=lambda p: p.reservation.cost_centre,
        per_item=True,
        editable=["*.amount_usd"],
        risk=risk,
        learn_risk=True,
        auto_approve_low_risk=True,
    )

    @flow.non_idempotent(approval=review, writes=[Payable.paid_usd], probe=find_payment, limits=ledger.LIMITS)
    def pay(p: Payable, ctx: Context, lines: Approved[list[Line]]) -> Patch:
        """Pay the approved lines to the vendor's bank account."""
        usd = total(lines.value)
        ledger.request("pay", vendor=p.vendor, order=p.invoice.order, iban=p.invoice.iban, usd=usd, reference=ctx.key)
        return Payable.paid_usd.set(usd)

    flow.chain(START, read.start)
    read.then(reserve)
    flow.chain(check_vendor, match)
    flow.outcomes(review, approved=pay, rejected=CANCEL)  # which releases the reservation
    flow.chain(pay, END)
    return match, review


flow = Flow("payables", Payable, budget=Budget(usd="2"), facts=[Payable.vendor, Payable.paid_usd])
flow.chain(*declare(flow))


class Sweep(State):
    files: Replace[int]


def scans_in_inbox() -> list[Path]:
    return sorted((folder() / "inbox").glob("*.[pP][dD][fF]"))


inbox = Flow("payables_inbox", Sweep, facts=[Sweep.files])
inbox.schedule("sweep", "* * * * *", when=lambda due: any(scans_in_inbox()))


@inbox.idempotent(writes=[Sweep.files], limits=[Limit("inbox", at_once=1)])
def collect(sweep: Sweep, ctx: Context) -> Patch:
    """Start a thread for each scan in the inbox. After a crash, its key keeps a scan from starting a second."""
    paths = scans_in_inbox()
    for path in paths:
        try:
            scan = Attachment.from_file(path)
        except ValueError:  # it is too large, and must not hold up the others
            path.rename(f"{path}.refused")
            continue
        start("payables", {"scan": scan}, key=f"inbox:{scan.sha256}:{path.stat().st_ctime_ns}")
        path.unlink()
    return Sweep.files.set(len(paths))


inbox.chain(START, collect, END)
