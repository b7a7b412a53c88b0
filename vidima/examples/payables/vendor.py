"""The child flow for a new vendor, or a new bank account. A person approves it before the ledger will pay to it."""

from vidima import CANCEL, END, START, Approved, Attachment, Context, Flow, Input, Patch, PolicyResult, Replace, State

from . import ledger


class Vendor(State):
    scan: Input[Attachment]
    vendor: Input[str]
    iban: Input[str]
    iban_on_file: Input[str | None] = Input(None)
    policy: Replace[PolicyResult]


flow = Flow("payables_vendor", Vendor)


def has_valid_checksum(iban: str) -> bool:
    """ISO 13616: with its first four characters last, and letters as 10 to 35, an IBAN is 1 modulo 97."""
    return iban.isascii() and iban.isalnum() and int("".join(str(int(c, 36)) for c in iban[4:] + iban[:4])) % 97 == 1


@flow.pure(writes=[Vendor.policy])
def screen(v: Vendor, ctx: Context) -> Patch:
    if not has_valid_checksum(v.iban):
        allowed, reason = False, "The IBAN's check digits are wrong."
    elif v.iban_on_file:
        allowed, reason = False, "The vendor has another account on file. Call them on a number that you know."
    else:
        allowed, reason = True, "The vendor is new, and the IBAN's check digits are right."
    return Vendor.policy.set(PolicyResult(allowed=allowed, reason=reason, version="1"))


review = flow.gate(
    "review",
    subject=Vendor.iban,
    evidence=[Vendor.policy],
    title=lambda v: f"Bank account of {v.vendor}",
    independent=True,  # whoever sent the invoice cannot approve its account
)


@flow.idempotent(limits=ledger.LIMITS)
def restore(v: Vendor, ctx: Context) -> Patch:
    """Put the earlier account back, since the invoice that named this one was not paid."""
    ledger.request("restore", vendor=v.vendor, iban=v.iban_on_file, replaces=v.iban)
    return Patch()


@flow.idempotent(approval=review, undo=restore, limits=ledger.LIMITS)
def register(v: Vendor, ctx: Context, iban: Approved[str]) -> Patch:
    """Put this bank account on file. The vendor's invoices are then paid to it."""
    ledger.request("register", vendor=v.vendor, iban=iban.value, replaces=v.iban_on_file)
    return Patch()


flow.chain(START, screen, review)
flow.outcomes(review, approved=register, rejected=CANCEL)  # it cancels the invoice too
flow.chain(register, END)
