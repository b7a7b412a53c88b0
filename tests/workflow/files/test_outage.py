import gc

from django.db import OperationalError

from tests.harness import start, work
from vidima import END, START, Attachment, Flow, Input, Patch, State
from workflow.store import files


class Invoice(State):
    scan: Input[Attachment]


def test_an_effect_whose_file_is_read_during_an_outage_waits_and_spends_no_attempt(transactional_db, monkeypatch):
    flow, posted, read, faults = Flow("invoices", Invoice), [], files.read, [OperationalError("the server closed")]

    def read_after_a_fault(*arguments):
        if faults:
            raise faults.pop()
        return read(*arguments)

    post = flow.non_idempotent(name="post")(lambda invoice, ctx: posted.append(invoice.scan.data) or Patch())
    flow.chain(START, post, END)
    thread = start(flow, scan=Attachment.of(b"read during an outage", "text/plain"))
    gc.collect()  # or this process would still hold the file
    monkeypatch.setattr(files, "read", read_after_a_fault)
    work()
    assert (faults, posted) == ([], [b"read during an outage"])
    assert [step.status for step in thread.steps()] == ["completed"]
