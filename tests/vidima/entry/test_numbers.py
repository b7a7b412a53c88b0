import io
from decimal import Decimal
from typing import Any

import pytest

import vidima as python
from audit.evals.cases import add_cases, cases_of, read_cases
from tests.harness import Handle, work
from tests.vidima.entry.conftest import waiting_flow
from vidima import Append, Input, State
from vidima.testing import run_flow
from workflow.machine.enums import PROGRAM

pytestmark = pytest.mark.usefixtures("orders")

LONG = "12345678901234567.89"
INPUT = f'{{"text": "a", "usd": {LONG}, "line": {{"usd": {LONG}}}}}'


def amounts(thread):
    state = Handle(thread.strip()).state
    return [state["usd"], state["line"]["usd"]]


def test_a_long_number_starts_a_thread_whole(vidima, caller):
    posted = caller("otto", "operator").post("threads", f'{{"flow": "orders", "input": {INPUT}}}'.encode())
    csv = f'text,usd,line\na,{LONG},"{{""usd"": {LONG}}}"\n'
    threads = [
        posted.json()["id"],
        vidima("start", "orders", "--input", INPUT).stdout,
        vidima("start", "orders", "--file", "-", input=INPUT).stdout,
        vidima("start", "orders", "--file", "-", "--repeats", "start", input=csv).stdout,
    ]
    assert list(map(amounts, threads)) == [[LONG, LONG]] * 4


def test_a_long_number_stays_whole_where_no_type_is_declared(vidima):
    class Loose(State):
        anything: Input[Any]
        members: Input[dict[str, Any]]
        payments: Append[Decimal]

    waiting_flow(Loose, version=2)
    line = f'{{"anything": {LONG}, "members": {{"usd": [{LONG}, 0.5]}}}}'
    for way in (["--input", line], ["--file", "-"]):
        state = Handle(vidima("start", "orders", *way, input=line).stdout.strip()).state
        assert (state["anything"], state["members"]) == (LONG, {"usd": [LONG, 0.5]})


def test_a_long_number_reaches_a_wait_whole(vidima, caller):
    threads = [python.start("orders", {"text": "a"}) for _ in range(2)]
    vidima("send", threads[0], "payment", "--value", LONG)
    caller("otto", "operator").post(f"threads/{threads[1]}/waits/payment", f'{{"value": {LONG}}}'.encode())
    work()
    assert [Handle(thread).state["payments"] for thread in threads] == [[LONG], [LONG]]


def test_a_long_number_in_a_case_stays_whole_in_its_file_and_once_stored(orders):
    read = read_cases(io.BytesIO(f'{{"name": "long", "input": {INPUT}}}'.encode()), "orders")
    add_cases("orders", read, by=PROGRAM)
    for case in (*read, *cases_of("orders")):
        state = run_flow(orders, case.input).state
        assert state.usd == state.line.usd == Decimal(LONG)
