"""A flow that takes a scan, shows it to a model and to a reviewer, and files it."""

import gc
import hashlib
import random
from datetime import date

from pydantic import BaseModel, HttpUrl

from vidima import END, START, Attachment, Flow, Input, Patch, Price, Prompt, Replace, StandIn, State
from workflow.definition import attachments
from workflow.runtime.registry import add_flow

LARGE = random.Random(1).randbytes(5 * 2**20 + 7)  # over the limit of a value
READ = Prompt("read", "What is the total?", version="1")


def digest(data):
    return hashlib.sha256(data).hexdigest()


def forget_files():
    """As in another process, which has to read each file from the database."""
    attachments._held.clear()
    gc.collect(0)


class Payment(BaseModel):
    total: str
    document: Attachment


class Invoice(State):
    scan: Input[Attachment]
    pages: Input[tuple[Attachment, ...]] = Input(())
    portal: Input[HttpUrl | None] = Input(None)
    due: Input[date | None] = Input(None)
    payment: Replace[Payment]
    notes: Replace[Attachment]


class Invoices:
    def __init__(self):
        self.flow, self.filed = Flow("invoices", Invoice), []
        flow, price = self.flow, Price(input="1", output="1")
        eyes = StandIn("eyes", lambda conversation, *_: "12.50", price=price)

        @flow.recorded(writes=[Invoice.payment, Invoice.notes])
        def read(invoice, ctx):
            total = ctx.ask(READ, {}, model=eyes, attachments=[invoice.scan])
            notes = Attachment.of(b"not for reviewers", "text/plain", name="notes.txt")
            return Invoice.payment.set(Payment(total=total, document=invoice.scan)) | Invoice.notes.set(notes)

        review = flow.gate("review", subject=Invoice.payment, editable=True)

        @flow.non_idempotent(approval=review)
        async def file_it(invoice, ctx, approved):
            with approved.value.document.open() as document:
                self.filed.append(digest(document.read()))
            return Patch()

        flow.chain(START, read, review)
        flow.outcomes(review, approved=file_it, rejected=END)
        flow.chain(file_it, END)
        add_flow(flow)
