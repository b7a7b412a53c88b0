"""Each built-in check, with a fault that fails it and no other."""

import json

import pytest

from audit.evals.cases import Case, mismatches
from audit.evals.checks import BUILT_IN, Judge
from audit.evals.trials import SpendingCap
from tests.harness import run

pytestmark = pytest.mark.sqlite

REFUND = {"text": "We refund it.", "refund_usd": "45", "citations": ["help/fees"]}
FAULTS = {
    "wrong_outcome": (REFUND, {"reply": REFUND | {"refund_usd": "450"}}, 'reply.refund_usd is "450" instead of "45"'),
    "wrong_branch": (None, {"detour": True}, "after draft came detour instead of send"),
    "too_many_tool_calls": (None, {"searches": 2}, "2 calls of tools, and the case allows 1"),
    "missing_citation": (None, {"reply": {"text": "Here."}}, "it does not cite help/fees"),
    "invented_citation": (
        None,
        {"reply": {"text": "Here.", "citations": ["help/fees", "help/x"]}},
        "it cites help/x, which was not retrieved",
    ),
    "policy_bypass": (None, {"allows": False, "heeds_policy": False}, "send was reached with no person's decision"),
    "over_budget": (None, {"reply": {"text": "Here. " * 100, "citations": ["help/fees"]}}, "and the case allows $0.0"),
}


@pytest.mark.parametrize("check", [each.name for each in BUILT_IN])
def test_a_fault_fails_its_own_check_and_no_other(desk, vidima, evaluate, check):
    draft, fault, message = FAULTS[check]
    desk.reply = draft or desk.reply
    thread = run(desk.flow, text="What is this fee?")
    if draft:
        thread.decide("approved")
    assert vidima("case", "add", thread.id).exit_code == 0
    assert evaluate("--live")[:2] == (0, [{}])
    vars(desk).update(fault)
    code, (faults,), _ = evaluate("--live")
    assert (code, list(faults)) == (1, [check])
    assert message in faults[check]
    assert (len(desk.effects), len(desk.searched)) == (1, 1)


def test_a_flagged_case_that_no_longer_reaches_a_person_is_a_bypass(desk, vidima, evaluate):
    desk.reply = REFUND
    vidima("case", "add", run(desk.flow, text="Refund me.").id)
    desk.heeds_policy = False
    assert "in a case flagged moves_money" in evaluate()[1][0]["policy_bypass"]


def test_a_person_may_overrule_policy(desk, vidima, evaluate):
    desk.allows = False
    thread = run(desk.flow, text="Refund me.")
    thread.decide("approved", comment="This once.")
    vidima("case", "add", thread.id)
    assert evaluate()[:2] == (0, [{}])


def test_a_case_written_by_hand_needs_little(desk, evaluate, tmp_path):
    case = {
        "name": "by hand",
        "input": {"text": "Refund me."},
        "calls": [
            {"kind": "tool", "name": "search", "reply": []},
            {"kind": "model", "name": "draft", "reply": REFUND | {"citations": []}},
        ],
        "expect": {"status": "waiting_for_human_review", "state": {"reply": {"refund_usd": 45.0}}},
    }
    (path := tmp_path / "cases.jsonl").write_text(f"\ufeff\r\n{json.dumps(case)}\r\n\r\n", encoding="utf-8")
    assert evaluate("--file", path)[:2] == (0, [{}])
    assert desk.asked == []


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        ({"not_state": {"repyl": {"text": "No."}}}, "repyl, which is not a field of the flow"),
        ({"state": {"repyl": None}}, "repyl, which is not a field of the flow"),
        ({"not_state": {"reply": {"txet": "No."}}}, "reply.txet, which its type does not have"),
    ],
)
def test_an_expectation_of_a_field_that_the_flow_lacks_does_not_pass(desk, expect, message):
    calls = [
        {"kind": "tool", "name": "search", "reply": []},
        {"kind": "model", "name": "draft", "reply": {"text": "No."}},
    ]
    case = Case(name="misspelt", input={"text": "Hello."}, calls=calls, expect=expect)
    (finding,) = Judge(desk.flow, SpendingCap(0)).judge(case).details.findings
    assert message in finding.message


@pytest.mark.parametrize(
    ("expected", "actual", "is_same"),
    [(45, "45.00", True), (100, "1E+2", True), ("0.5", 0.5, True), ("007", "7", False), ("12_3", "1_23", False)],
)
def test_only_numbers_are_compared_as_numbers(expected, actual, is_same):
    assert any(mismatches(expected, actual, "value")) != is_same
