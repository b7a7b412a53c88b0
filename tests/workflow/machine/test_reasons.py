"""Reasons are stored as codes. Their English is made when they are read, and nothing depends on it."""

import gzip
import json
import random
import re
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from string import Formatter

import pytest

from audit.integrity.database import verify_thread
from audit.replay import replay, transcript_of
from tests.harness import ADA, run
from tests.vidima.testing.flows import RATE, orders
from tests.workflow.agents.desk import in_the_kit
from vidima import END, FAIL, START, Budget, Choice, Fatal, Flow, Patch, State
from vidima.testing import REAL, InTurn, run_flow
from workflow.actions import cancel_thread
from workflow.machine import format1, wording
from workflow.machine.reasons import Code, code_of, joined, read
from workflow.machine.state import BranchState
from workflow.machine.wording import SENTENCES, for_node, sentence
from workflow.models import Event
from workflow.simulation import simulation

ROOT = Path(__file__).parents[3]
EXAMPLES = {"": "a.b", "d": 3, ",": 12_000, "g": 0.5, "reason": ["timed_out", 30]}


def reword(monkeypatch):
    for code in Code:
        monkeypatch.setitem(wording.SENTENCES, code, "something else")


class StoppedClock(datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime(2026, 1, 1, tzinfo=UTC)


def pay(usd: int) -> str:
    if usd == 5:
        raise TimeoutError
    return "Paid."


def histories(monkeypatch):
    """Threads that fail, wait and are decided in many ways, with the same time, ids and salts in each run."""
    chance = random.Random(1)
    monkeypatch.setattr("os.urandom", chance.randbytes)
    monkeypatch.setattr("random.uniform", chance.uniform)
    monkeypatch.setattr(simulation, "datetime", StoppedClock)
    parts, script = {"parts": ["bolt", "gear"]}, {"price_of": REAL, RATE: "good"}
    failing = script | {"price_of": InTurn(OSError, OSError, OSError, 11)}
    troubled = orders()
    troubled.trouble += [OSError(), OSError()]
    return [
        run_flow(orders().flow, parts, script=script).edit(20).approve("Fine.").send("signed", "Ada"),
        run_flow(orders().flow, parts, script=script).advance(timedelta(days=2)),
        run_flow(orders(quorum=2, independent=True).flow, parts, script=script).approve().reject("No.", by="ben"),
        run_flow(troubled.flow, parts, script=script).approve().reconcile("run_again").cancel(),
        run_flow(orders(budget=Budget(tokens=1)).flow, {"parts": ["bolt"]}, script=failing).retry(),
        in_the_kit(pay, {"usd": 5}, {"usd": 6}, approval=False).reconcile("give_up").approve(),
    ]


def test_rewording_every_sentence_changes_no_behaviour_and_no_hash(monkeypatch):
    run_flow(
        orders().flow, {"parts": ["bolt", "gear"]}, script={"price_of": REAL, RATE: "good"}
    ).approve()  # makes keys
    before = histories(monkeypatch)
    shown = {thread.reason for thread in before}
    reword(monkeypatch)
    after = histories(monkeypatch)
    assert [thread.events for thread in after] == [thread.events for thread in before]
    assert (len(shown), {thread.reason for thread in after}) == (6, {"something else"})


def refusing(error=None, because=""):
    class Nothing(State):
        pass

    flow = Flow("refusing", Nothing)

    @flow.pure()
    def check(state, ctx):
        if error:
            raise error
        return Patch()

    flow.chain(START, check)

    @flow.route(check, no=FAIL, yes=END)
    def choose(state, ctx):
        return Choice("no", because=because)

    return flow


@pytest.mark.usefixtures("transactional_db")
def test_a_thread_verifies_and_replays_after_rewording(monkeypatch):
    flow = refusing(Fatal("no such customer"))
    thread = run(flow)
    step = thread.row.steps.get()
    assert (step.reason, step.policy) == ('["raised","Fatal"]', '["retry",3,1,300,600]')
    assert thread.reason == "check raised Fatal: no such customer"
    cancel_thread(thread.id, by=ADA, reason="a private remark")
    events = json.dumps(list(Event.objects.values_list("data", flat=True)))
    assert ("customer" in events, "private" in events) == (False, False)
    reword(monkeypatch)
    verify_thread(thread.id)
    assert replay(transcript_of(thread.id), flow).difference is None


@pytest.mark.parametrize("text", ['["cancelled","ada"]', "lost its worker", "{0} {parts:names}"])
def test_a_flows_own_text_is_never_read_as_a_code(text):
    thread = run_flow(refusing(because=text))
    assert (thread.reason, thread.edges[-1].because) == (text, text)


def test_every_code_has_a_sentence():
    assert list(SENTENCES) == list(Code)


@pytest.mark.parametrize("code", format1.SENTENCES)
def test_each_sentence_of_format_1_is_read_as_its_code(code):
    kinds = [kind for _, _, kind, _ in Formatter().parse(format1.SENTENCES[code]) if kind is not None]
    stored = Code(code)(*(EXAMPLES[kind] for kind in kinds))
    assert read(for_node(stored)) == json.loads(stored)
    assert sentence(for_node(stored)) == sentence(stored) != stored


def test_the_sentences_in_a_released_database_are_known():
    dump = gzip.decompress((ROOT / "tests/releases/homes/0.1/sqlite/database.sql.gz").read_bytes()).decode()
    found = set(re.findall(r'"status": ?"\w+", ?"reason": ?"([^"]+)"', dump))
    found |= set(re.findall(r'"(?:trigger|policy)": ?"([^"]+)"', dump))
    assert len(found) == 10
    assert [each for each in found if code_of(each) == Code.TEXT] == []


def test_a_reason_of_format_1_can_be_part_of_a_new_one():
    old = "m has no known price, which a dollar budget needs; give it `price=` or set VIDIMA_MODEL_PRICE; and more"
    stored = joined(old, Code.HTTP_STATUS(503))
    assert json.loads(stored) == ["all", ["no_price", "m"], ["text", "and more"], ["http_status", 503]]
    assert sentence(stored) == f"{old}; was answered with HTTP 503"


@pytest.mark.parametrize(
    "stored",
    ["A; b;  c", '["unknown"]', '["timed_out"]', '["timed_out","x"]', '["quote",1,2]', '["', "attempt 1 " * 999],
)
def test_what_is_not_understood_is_shown_as_it_is(stored):
    assert sentence(stored) == stored


def test_the_migration_keeps_each_renamed_value_of_a_branchs_state():
    counters = {"verdicts": {"verdicts": {"outcome": "approved", "opened": 4, "votes": []}}}
    cause = {"node": "pay", "place": "1", "reason_ref": "ab"}
    visit = {"forgiven": 2, "silent": [3], "setback": cause, "split": {"total": 2, "gathered": counters}}
    old = json.dumps({"format": 1, "counters": counters, "visit": visit})
    migration = import_module("workflow.migrations.0009_branch_state_keys")
    state = BranchState.read(migration.in_format_2(json.loads(old)))
    visit = state.visit
    assert (visit.attempts_before_retry, visit.orphaned_steps, visit.fallback_cause.reason_ref) == (2, [3], "ab")
    assert [list(each.gate_results) for each in (state.counters, visit.split.gathered)] == [["verdicts"]] * 2
