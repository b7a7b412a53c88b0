import json
import shutil
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from functools import partial
from typing import Annotated, Literal

import pytest
from django.core import serializers
from django.core.files.uploadedfile import SimpleUploadedFile
from pydantic import AfterValidator, BaseModel, SecretStr

import vidima as python
from audit.events import Signer
from audit.retention import erase_thread
from audit.rotation import rotate_key
from tests.harness import Handle, in_parallel, work
from tests.vidima.entry.conftest import WAYS, Line, waiting_flow
from vidima import Append, Input, Refused, State
from vidima.testing import run_flow
from workflow.batches.actions import feed_batches
from workflow.models import Batch, Delivery, Event, Thread
from workflow.runtime.idempotency import text_digest, value_digest
from workflow.runtime.registry import forget_added_flows
from workflow.signing.keys import HASHING_SECRET, ensure_keys, key_folder

pytestmark = pytest.mark.usefixtures("orders")

VALUES = {"text": "a", "usd": "18.40", "line": {"usd": 5, "tags": {"x": 1, "y": 2}}}
RESPELLED = {"line": {"tags": {"y": 2, "x": 1}, "usd": "5.0"}, "usd": 18.4, "text": "a"}


def erase(thread):
    python.send(thread, "payment", 1, key="paid")
    work()
    erase_thread(thread, Signer.command(), reason="asked")


@pytest.mark.parametrize("erased", [False, True])
@pytest.mark.parametrize("first_way", WAYS[:3])
def test_equal_inputs_give_the_first_thread_and_others_are_refused_by_every_way(ways, first_way, erased):
    first = ways.start(first_way, VALUES, "customer-7")
    if erased:
        erase(first)
    assert python.start("orders", VALUES | {"line": Line(**VALUES["line"])}, key="customer-7") == first
    for way in WAYS:
        assert [ways.start(way, each, "customer-7") for each in (VALUES, RESPELLED)] == [first, first]
        for other in (VALUES | {"usd": "18.41"}, {"text": "a", "usd": "18.40"}, VALUES | {"usd": "no number"}):
            with pytest.raises(Refused, match=f"{first}, from other inputs"):
                ways.start(way, other, "customer-7")
    assert Thread.objects.count() == 1


def test_a_default_may_be_spelled_out_or_left_out():
    for key, calls in {"a": [{}, {"usd": "20.0"}], "b": [{"usd": 20}, {}]}.items():
        assert len({python.start("orders", {"text": "a", **more}, key=key) for more in calls}) == 1


def test_of_starts_that_race_one_wins_and_those_with_other_inputs_are_told():
    texts = ["a", "b"] * 4
    results = in_parallel(*(partial(python.start, "orders", {"text": text}, key="k") for text in texts))
    winner = Handle(Thread.objects.get().id)
    for text, result in zip(texts, results, strict=True):
        assert result == str(winner.id) if text == winner.state["text"] else isinstance(result, Refused)


def test_a_repeat_matches_after_a_deploy_that_changes_defaults_and_inputs():
    class Changed(State):
        text: Input[str]
        usd: Input[Decimal] = Input(Decimal(99))
        region: Input[str]
        payments: Append[Decimal]

    first = python.start("orders", {"text": "a"}, key="k")
    forget_added_flows()
    waiting_flow(Changed, version=2)
    assert python.start("orders", {"text": "a"}, key="k") == first
    with pytest.raises(Refused, match="other inputs"):
        python.start("orders", {"text": "a", "region": "north"}, key="k")


@pytest.mark.parametrize("kind", [int, list[int], datetime, Line])
def test_other_inputs_are_refused_where_only_a_version_with_other_types_is_loaded(kind):
    changed = type("Changed", (State,), {"__annotations__": {"text": Input[kind], "payments": Append[Decimal]}})
    python.start("orders", {"text": "a"}, key="k")
    forget_added_flows()
    value = {int: 1, list[int]: [1], datetime: "2026-01-01T00:00", Line: {"usd": 1}}[kind]
    with pytest.raises(Refused, match="other inputs"):
        python.start(waiting_flow(changed, version=2), {"text": value}, key="k")


def test_a_repeat_matches_though_its_value_is_no_longer_valid():
    in_stock = {"bolt"}

    def stocked(part):
        assert part in in_stock
        return part

    class Stocked(State):
        part: Input[Annotated[str, AfterValidator(stocked)]]
        payments: Append[Decimal]

    flow = waiting_flow(Stocked, version=2)
    first = python.start(flow, {"part": "bolt"}, key="k")
    in_stock.clear()
    assert python.start(flow, {"part": "bolt"}, key="k") == first


class Yes(BaseModel):
    answer: Literal["yes"] = "yes"


class No(BaseModel):
    answer: Literal["no"] = "no"


def _changed_in_place():
    line = Line(usd=1)
    line.tags["x"] = 1
    return line


@pytest.mark.parametrize(
    ("one", "other", "equal"),
    [
        (1, Decimal("1.00"), True),
        ({1, 9, 17}, {17, 9, 1}, True),
        (datetime(2026, 1, 1, 12, tzinfo=UTC), datetime(2026, 1, 1, 13, tzinfo=timezone(timedelta(hours=1))), True),
        (Line(usd=1), Line(usd=1), True),
        (1, True, False),
        ("7", 7, False),
        ([1, 2], [2, 1], False),
        (Decimal("1" * 40), Decimal("1" * 39 + "2"), False),
        (SecretStr("a"), SecretStr("b"), False),
        (Yes(), No(), False),
        (Line(usd=1), _changed_in_place(), False),
        (iter([1]), iter([2]), False),
    ],
)
def test_which_values_are_equal(one, other, equal):
    assert (value_digest(one) == value_digest(other)) is equal


@pytest.mark.parametrize("erased", [False, True])
def test_a_send_key_delivers_once_and_refuses_another_value_by_every_way(ways, erased):
    thread = python.start("orders", {"text": "a"})
    ways.send("otto", thread, "5.50", "k")
    if erased:
        work()
        erase_thread(thread, Signer.command(), reason="asked")
    for way in WAYS:
        ways.send(way, thread, 5.5, "k")
        with pytest.raises(Refused, match="another value"):
            ways.send(way, thread, 6, "k")
    assert Delivery.objects.count() == 1


def test_the_kit_treats_a_send_key_alike(orders):
    thread = run_flow(orders, {"text": "a"}).send("payment", 5, key="k").send("payment", "5.0", key="k")
    with pytest.raises(Refused, match="another value"):
        thread.send("payment", 6, key="k")
    assert thread.state.payments == [5]


def start_lines(vidima, *rows, key="may"):
    return vidima("start", "orders", "--file", "-", "--key", key, input="\n".join(map(json.dumps, rows))).stdout.split()


def test_a_row_is_the_same_whatever_its_defaults_and_the_order_of_its_members(vidima):
    (first,) = start_lines(vidima, VALUES)
    assert start_lines(vidima, RESPELLED) == [first]
    assert (Thread.objects.count(), Batch.objects.count()) == (1, 1)


def test_a_validator_runs_once_by_every_way(ways, vidima, client_of):
    values, page = {"text": "a", "marked": "hi"}, client_of(ways.callers["otto"].user)
    for way in WAYS[:3]:
        ways.start(way, values, way)
    start_lines(vidima, values)
    page.post("/start/orders/", values | {"usd": "1", "_key": "k"})
    file = SimpleUploadedFile("a.csv", b"text,marked\na,hi\n")
    page.post(page.post("/batches/new/", {"flow": "orders", "file": file}).url, {"repeats": "start"})
    feed_batches()
    assert [Handle(thread.id).state["marked"] for thread in Thread.objects.all()] == ["hi!"] * 6


@pytest.fixture
def own_keys(configure, tmp_path):
    configure(home=tmp_path / "home")
    ensure_keys()


def test_no_stored_digest_can_be_worked_out_without_the_secret(vidima, own_keys):
    def digests():
        thread = python.start("orders", {"text": "a"}, key="customer-7")
        python.send(thread, "payment", 1, key="customer-7")
        (row,) = start_lines(vidima, {"text": "a"}, key="customer-7")
        started, sent = Handle(thread), Delivery.objects.get(thread=thread)
        of_batch = [Handle(row).key_digest, Batch.objects.get(rows__thread=row).digest]
        return {started.key_digest, *started.input_digests, sent.key_digest, *sent.value_digests, *of_batch}

    before = digests()
    stored = serializers.serialize("json", [*Thread.objects.all(), *Delivery.objects.all(), *Event.objects.all()])
    assert "customer-7" not in stored and text_digest("customer-7") not in stored
    shutil.rmtree(key_folder())
    ensure_keys()
    vidima("key", "forget", "--yes")
    assert before.isdisjoint(digests())


@pytest.mark.parametrize("option", [{"key": 42}, {"budget": 3}])
def test_a_key_or_a_budget_of_another_type_is_refused(vidima, option):
    with pytest.raises(Refused, match="not int"):
        python.start("orders", {"text": "a"}, **option)


def test_keys_outlast_rotations_and_a_lost_secret_starts_nothing(vidima, own_keys):
    start = partial(python.start, "orders", {"text": "a"}, key="k")
    first = start()
    for _ in range(2):
        rotate_key(Signer.command())
        assert start() == first
    assert "nothing was forgotten" in vidima("key", "forget", "--yes").stderr

    (key_folder() / HASHING_SECRET).unlink()
    for act in (start, partial(python.send, first, "payment", 1, key="k")):
        with pytest.raises(Refused, match="lacks the secret"):
            act()
    assert (start_lines(vidima, {"text": "a"}), Thread.objects.count()) == ([], 1)

    assert vidima("key", "forget", input="n\n").exit_code == 1
    vidima("key", "forget", "--yes")
    assert first != start() == start()
    assert Event.objects.filter(kind="keys.forgotten").count() == 1
