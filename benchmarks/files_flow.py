from vidima import END, START, Attachment, Flow, Input, State


class Invoice(State):
    scan: Input[Attachment]


flow = Flow("invoices", Invoice)
review = flow.gate("review", subject=Invoice.scan)
flow.chain(START, review)
flow.outcomes(review, approved=END, rejected=END)
