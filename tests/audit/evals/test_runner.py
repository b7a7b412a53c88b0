import itertools
import json
from decimal import Decimal
from xml.etree import ElementTree

import pytest

from audit.evals.reports import Comparison
from audit.models import EvalRun, PassRate
from tests.audit.evals import desk as desk_module
from tests.audit.evals.test_checks import REFUND
from tests.harness import run
from vidima import Fatal, Prompt
from workflow.models import Branch, Call, Day, Thread

GRADERS = """
from vidima import Price, StandIn
from vidima.evals import Grader, check

def respond(name, prompt):
    {body}

polite = Grader("polite", "The reply is polite.", model=StandIn("judge", respond, price=Price(input="1", output="1")))

@check
def short(trial):
    {check}
"""


@pytest.fixture
def refund(desk, vidima):
    desk.reply = REFUND
    thread = run(desk.flow, text="Refund me.")
    thread.decide("approved")
    vidima("case", "add", thread.id, "--name", "refund")
    desk.asked.clear()
    return thread


@pytest.fixture
def checks(tmp_path):
    def write(body='return \'{"reason": "It is.", "passed": true}\'', check="return None"):
        (path := tmp_path / "checks.py").write_text(GRADERS.format(body=body, check=check))
        return path

    return write


def test_a_run_on_recordings_reaches_nothing_and_stays_out_of_production(desk, refund, evaluate):
    def production():
        return [list(model.objects.values()) for model in (Thread, Branch, Call, Day)]

    before = production()
    code, _, report = evaluate()
    assert (code, report["results"][0]["path"], report["spent_usd"]) == (0, refund.path, "0")
    assert desk.asked == []
    assert Decimal(evaluate("--live")[2]["spent_usd"]) == refund.cost_usd
    assert (len(desk.asked), desk.searched, desk.effects, production()) == (1, ["Refund me."], ["pay"], before)


def test_an_approval_does_not_carry_over_to_a_changed_draft(desk, refund, evaluate):
    desk.reply = REFUND | {"text": "It is refunded."}
    code, _, report = evaluate("--live")
    (result,) = report["results"]
    assert (code, result["stopped_at"], result["path"]) == (0, "review", ["retrieve", "draft", "review"])


def test_an_approval_does_not_carry_over_to_a_draft_that_policy_now_refuses(desk, refund, evaluate):
    desk.allows = False
    assert evaluate()[2]["results"][0]["stopped_at"] == "review"


def test_a_new_prompt_is_tried_live_and_shows_among_the_versions(desk, refund, evaluate, tmp_path):
    (path := tmp_path / "terse.j2").write_text("Be terse: {{ text }} {{ sources }}")
    evaluate("--live")
    assert evaluate("--live", "--prompt", f"draft={path}")[0] == 0
    assert desk.asked[-1] == "Be terse: Refund me. ['help/fees', 'help/cards']"
    ((name, was, now),) = Comparison(*EvalRun.objects.order_by("id")).versions
    assert (name, was[:3], now[:10]) == ("prompt draft", "1 (", "terse.j2 (")
    assert evaluate("--live", "--prompt", f"drat={path}")[0] == 1


def test_repeats_give_a_rate_with_an_interval(desk, refund, evaluate):
    evaluate("--live", "--repeat", 8)
    drafts = itertools.cycle([REFUND, REFUND, REFUND, REFUND | {"refund_usd": "9"}])
    desk.reply = lambda: next(drafts)
    code, _, report = evaluate("--live", "--repeat", 8)
    assert (code, report["pass_rate"]) == (1, 0.75)
    assert report["interval"] == pytest.approx([0.4093, 0.9285], abs=1e-4)
    (pair,) = Comparison(*EvalRun.objects.order_by("id")).pairs
    assert (pair.change, pair.may_be_chance) == ("broke", True)
    assert evaluate("--live", "--repeat", 8, "--min-pass-rate", 0.75)[0] == 0


def test_a_rate_is_never_rounded_to_all_or_none():
    assert [PassRate(passed, 1000).percent for passed in (0, 1, 999, 1000)] == ["0%", "1%", "99%", "100%"]
    assert PassRate(10, 10).range == "72% to 100%"


def test_the_cap_is_never_passed_and_what_it_cuts_off_does_not_pass(desk, refund, evaluate):
    code, faults, report = evaluate("--live", "--repeat", 30, "--max-usd", "0.2", "--min-pass-rate", 0)
    assert (code, report["passed"], report["errors"]) == (1, len(desk.asked), 30 - len(desk.asked))
    assert 0 < Decimal(report["spent_usd"]) <= Decimal("0.2")
    assert "spending cap of $0.2" in faults[-1]["not_run"]


def test_own_checks_and_graders_count_and_a_graders_label_says_what_it_is(refund, vidima, checks, tmp_path):
    path = checks(
        'return \'{"reason": "Curt\\\\u0000.", "passed": false}\'', "return f'{len(trial.state.reply.text)} letters'"
    )
    result = vidima("eval", "desk", "--checks", path, "--junit", tmp_path / "junit.xml")
    assert result.exit_code == 1
    assert "polite (model-labelled, by judge): Curt\\x00." in result.stdout
    assert "short: 13 letters" in result.stdout
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["1", "1", "0"]
    assert "model-labelled" in suite.find("testcase[@name='refund']/failure").text
    assert EvalRun.objects.get().spent_nanos > 0


class TestAnEvalThatDidNotRunDidNotPass:
    @pytest.fixture
    def error(self, vidima, tmp_path):
        def evaluate(*options):
            result = vidima("eval", "desk", "--min-pass-rate", 0, "--junit", tmp_path / "junit.xml", *options)
            suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
            assert (result.exit_code, suite.get("errors"), suite.get("failures")) == (1, "1", "0")
            return suite.find("testcase/error").text or suite.find("testcase/error").get("message")

        return evaluate

    @pytest.mark.parametrize("failure", [ConnectionError("down"), Fatal("bad key")], ids=repr)
    def test_the_model_errors(self, desk, refund, error, failure):
        def fail():
            raise failure

        desk.reply = fail
        assert f"the call to clerk failed: raised {type(failure).__name__}" in error("--live")

    def test_but_not_when_a_retry_gets_through(self, desk, refund, evaluate):
        def once():
            desk.reply = REFUND
            raise ConnectionError

        desk.reply = once
        assert evaluate("--live")[0] == 0

    @pytest.mark.parametrize("body", ["raise OSError('down')", "return 'Looks fine to me!'"])
    def test_the_grader_errors(self, refund, error, checks, body):
        assert error("--checks", checks(body)).startswith("polite: ")

    @pytest.mark.parametrize("check", ["return 1 / 0", "return False"])
    def test_a_check_errors(self, refund, error, checks, check):
        assert error("--checks", checks(check=check)).startswith("short: it raised")

    def test_no_model_is_named(self, refund, error, checks):
        (path := checks()).write_text("from vidima.evals import Grader\npolite = Grader('polite', 'It is polite.')")
        assert "no model is named" in error("--checks", path)

    def test_the_set_is_empty(self, desk, error, tmp_path):
        assert "an empty set does not pass" in error()
        (tmp_path / "empty.jsonl").write_text("\n")
        assert "an empty set does not pass" in error("--file", tmp_path / "empty.jsonl")

    def test_a_name_matches_no_case(self, refund, error):
        assert "no case called 'refnud'" in error("--case", "refnud")

    def test_a_recording_is_missing(self, refund, error, monkeypatch):
        monkeypatch.setattr(desk_module, "DRAFT", Prompt("draft", "Something else", version="2"))
        assert "a live run would ask the model" in error()

    def test_the_input_no_longer_fits(self, desk, error, tmp_path):
        (tmp_path / "old.jsonl").write_text(json.dumps({"name": "old", "input": {"message": "Hello"}}))
        assert "does not fit the flow" in error("--file", tmp_path / "old.jsonl")
