"""What must be the same through Python, the commands, the API, the pages and files."""

import json
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, Field

import vidima as python
from tests.vidima.api.conftest import caller  # noqa: F401
from tests.vidima.cli.conftest import vidima  # noqa: F401
from vidima import END, START, Append, Flow, Input, Refused, State
from workflow.runtime.registry import add_flow


class Line(BaseModel):
    usd: Decimal
    id: UUID = Field(default_factory=uuid4)
    tags: dict[str, int] = {}


class Order(State):
    text: Input[str]
    usd: Input[Decimal] = Input(Decimal(20))
    line: Input[Line | None] = Input(None)
    marked: Input[Annotated[str, AfterValidator(lambda text: f"{text}!" if text else text)]] = Input("")
    payments: Append[Decimal]


def waiting_flow(state=Order, **options):
    flow = Flow("orders", state, **options)
    flow.chain(START, flow.wait("payment", into=state.payments), END)
    add_flow(flow)
    return flow


@pytest.fixture
def orders(transactional_db):
    return waiting_flow()


class Ways:
    """Each gives the thread's id or None, and raises `Refused` where its entry point refuses."""

    def __init__(self, command, callers):
        self.command, self.callers = command, callers

    def start(self, way, values, key):
        if way == "python":
            return python.start("orders", values, key=key)
        if way == "command":
            return self._run("start", "orders", "--input", json.dumps(values), "--key", key)
        return self._post(way, "threads", {"flow": "orders", "input": values}, key)["id"]

    def send(self, way, thread, value, key):
        if way == "python":
            python.send(thread, "payment", value, key=key)
        elif way == "command":
            self._run("send", thread, "payment", "--value", json.dumps(value), "--key", key)
        else:
            self._post(way, f"threads/{thread}/waits/payment", {"value": value}, key)

    def _run(self, *arguments):
        if (result := self.command(*arguments)).exit_code:
            raise Refused(result.stderr)
        return result.stdout.strip()

    def _post(self, name, path, body, key):
        if (response := self.callers[name].post(path, body, key)).status_code == 409:
            raise Refused(response.json()["detail"])
        assert response.status_code in (200, 201), response.content
        return response.json()


WAYS = ("python", "command", "otto", "olga")


@pytest.fixture
def ways(vidima, caller):  # noqa: F811
    return Ways(vidima, {name: caller(name, "operator") for name in WAYS[2:]})
