import asyncio
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import vidima
from audit.retention import erase_thread
from tests.audit.histories import ADMIN
from tests.harness import run, work
from vidima import END, FAIL, START, Append, Flow, Input, Refused, Replace, State, ThreadFailed
from workflow.runtime.registry import add_flow
from workflow.store.offload import offload

pytestmark = pytest.mark.django_db(transaction=True)


class Payment(BaseModel):
    usd: Decimal
    on: date


class Invoice(State):
    vendor: Input[str] = Input("Acme")
    payments: Append[Payment]


PAYMENT = Payment(usd="18.40", on=date(2026, 1, 31))


def invoices(then=END, state=Invoice):
    flow = Flow("invoices", state)
    flow.chain(START, flow.wait("payment", into=Invoice.payments), then)
    return flow


def test_a_result_is_typed_and_comes_only_from_a_completed_thread():
    thread = run(invoices())
    assert vidima.status(thread.id)["status"] == "waiting_for_event"
    with pytest.raises(TimeoutError):
        vidima.result(thread.id, timeout=0.02)
    vidima.send(thread.id, "payment", PAYMENT)
    state = vidima.result(thread.id, timeout=0)
    assert (type(state), state.vendor, state.payments) == (Invoice, "Acme", [PAYMENT])
    erase_thread(thread.id, ADMIN, reason="asked")
    with pytest.raises(Refused, match="erased"):
        vidima.result(thread.id)


def test_a_result_has_the_fields_that_a_deploy_has_added_since():
    class Later(Invoice):
        note: Replace[str] = Replace("none")
        tags: Append[str]

    thread = run(invoices())
    vidima.send(thread.id, "payment", PAYMENT)
    add_flow(invoices(state=Later))
    state = vidima.result(thread.id)
    assert (state.payments, state.note, state.tags) == ([PAYMENT], "none", [])


def test_a_failed_or_cancelled_thread_has_no_result(person):
    thread = run(invoices(then=FAIL))
    vidima.send(thread.id, "payment", PAYMENT)
    with pytest.raises(ThreadFailed, match="ended as failed"):
        vidima.result(thread.id)
    vidima.cancel(thread.id, reason="Paid by cheque.", by=person("otto").username)
    with pytest.raises(ThreadFailed) as caught:
        vidima.result(thread.id)
    assert caught.value.status == "cancelled" and "otto" in caught.value.reason and "cheque" in caught.value.reason


@pytest.mark.parametrize("name", ["status", "result", "events", "cancel"])
def test_an_unknown_thread_is_refused(name):
    async def ask():
        asked = getattr(vidima.aio, name)("nonsense")
        await (anext(asked) if name == "events" else asked)

    for call in (lambda: getattr(vidima, name)("nonsense"), lambda: asyncio.run(ask())):
        with pytest.raises(Refused, match="no thread"):
            call()


def test_coroutines_wait_side_by_side():
    async def kinds(thread_id):
        return [(event.kind, event.status) async for event in vidima.aio.events(thread_id)]

    async def main():
        paid, dropped = [await vidima.aio.start(invoices(), {}, key=key) for key in "ab"]
        await offload(work)
        waits = [vidima.aio.result(paid, None), vidima.aio.result(dropped, None), kinds(paid), kinds(paid)]
        waiting = asyncio.gather(*waits, return_exceptions=True)
        with pytest.raises(TimeoutError):
            await vidima.aio.result(paid, timeout=0.05)
        await vidima.aio.send(paid, "payment", PAYMENT)
        await vidima.aio.cancel(dropped)
        assert (await vidima.aio.status(dropped))["status"] == "cancelled"
        return await asyncio.wait_for(waiting, 90)

    state, failure, one, other = asyncio.run(main())
    assert state.payments == [PAYMENT] and isinstance(failure, ThreadFailed)
    assert one == other and (one[0], one[-1]) == (("thread.started", None), ("thread.status", "completed"))
