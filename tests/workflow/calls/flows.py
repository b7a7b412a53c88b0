"""The smallest flows that make calls."""

from itertools import count
from typing import Any

from tests.harness import run
from vidima import END, START, Flow, Prompt, Replace, State
from workflow.store import blobs

SAY = Prompt("say", "Say {{ what }}.", version="1")
_numbers = count()


class Result(State):
    value: Replace[Any]


def flow_of(work, *, kind="recorded", budget=None, daily_usd=None, **options):
    """One node, `work`, which keeps what `work(ctx)` gives."""
    flow = Flow(f"calls-{next(_numbers)}", Result, budget=budget, daily_usd=daily_usd)

    def node(state, ctx):
        return Result.value.set(work(ctx))

    node.__name__ = "work"
    flow.chain(START, getattr(flow, kind)(writes=[Result.value], **options)(node), END)
    return flow


def ask(model=(), *, output=str, **options):
    """Run a thread that asks one question."""
    return run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "hello"}, output=output, model=model), **options))


def statuses(thread):
    return [call.status for call in thread.calls()]


def request_of(thread, number=1):
    return blobs.read_json(thread.id, thread.calls()[number - 1].request_ref)
