"""A flow whose one node needs a worker of the queue `erp`."""

from vidima import END, START, Flow, Input, Patch, State
from workflow import scheduler

scheduler.READING_SHARE = 1  # or after one slow reading, a worker would not look at priorities for some seconds


class Booking(State):
    name: Input[str]


flow = Flow("booking", Booking)


@flow.idempotent(queue="erp")
def book(booking, ctx):
    return Patch()


flow.chain(START, book, END)
