import json

import pytest

import vidima as public
from audit.models import EvalCase, EvalResult
from tests.audit.evals.test_checks import REFUND
from tests.harness import ADA, BEN, pass_time, run, start, work
from tests.vidima.testing.flows import orders, rater
from workflow.definition.stored_json import plain
from workflow.models import Event


@pytest.fixture
def waiting(desk):
    desk.reply = REFUND
    return run(desk.flow, text="Refund my secret purchase.")


def test_a_case_holds_what_its_thread_saw_and_spent(waiting, vidima):
    waiting.decide("approved")
    vidima("case", "add", waiting.id)
    case = json.loads(vidima("case", "export", "desk").stdout)
    search, draft = case["calls"]
    assert (case["format"], case["input"], case["policy_flags"]) == (
        1,
        {"text": "Refund my secret purchase."},
        ["moves_money"],
    )
    assert (plain(search["reply"])[0]["snapshot"], draft["version"], draft["model"]) == ("monday", "1", "clerk")
    assert (case["expect"]["path"], case["expect"]["state"]) == (waiting.path, {"paid": "45"})
    assert float(case["expect"]["max_usd"]) == pytest.approx(float(waiting.cost_usd) * 1.5)


def test_cases_go_to_a_file_and_back(waiting, vidima, evaluate, tmp_path):
    name = vidima("case", "add", waiting.id).stdout.strip()
    assert "already has a case" in vidima("case", "add", waiting.id).stderr
    (path := tmp_path / "cases.jsonl").write_text(vidima("case", "export", "desk").stdout)
    assert vidima("case", "remove", "desk", name).exit_code == 0
    assert evaluate("--file", path)[0] == 0
    for _ in range(2):
        assert vidima("case", "import", "desk", path).stdout == f"{name}\n"
    assert vidima("case", "export", "desk").stdout == path.read_text()
    assert name in vidima("case", "list").stdout


def test_a_rejection_offers_a_case_that_fails_until_the_draft_changes(desk, waiting, vidima, evaluate):
    assert "No reviewer has rejected" in vidima("case", "add", waiting.id, "--correction").stderr
    waiting.decide("rejected", comment="Nothing is owed.")
    assert str(waiting.id) in vidima("case", "list", "--offered").stdout
    vidima("case", "add", waiting.id, "--correction")
    assert str(waiting.id) not in vidima("case", "list", "--offered").stdout
    assert list(evaluate("--live")[1][0]) == ["wrong_outcome"]
    desk.reply = REFUND | {"refund_usd": "1"}
    assert evaluate("--live")[0] == 0


def test_an_edit_offers_a_case_that_wants_its_amount_in_any_words(desk, waiting, vidima, evaluate):
    waiting.decide("edited", edit=REFUND | {"text": "We refund a part.", "refund_usd": "20"})
    waiting.decide("approved")
    vidima("case", "add", waiting.id)
    vidima("case", "add", waiting.id, "--correction")
    as_it_ran, correction = evaluate()[1]
    assert (as_it_ran, 'instead of "20"' in correction["wrong_outcome"]) == ({}, True)
    desk.reply = REFUND | {"text": "Twenty it is.", "refund_usd": "20.00"}
    assert evaluate("--live")[1] == [{}, {}]


def test_threads_with_maps_quorums_waits_expiries_and_reconciliations_pass_as_cases(vidima):
    world = orders(model=rater(), quorum=2)
    signed, lapsed, reconciled, expired = threads = [run(world.flow, parts=["bolt", "gear", "nut"]) for _ in range(4)]
    for thread in threads[:3]:
        world.trouble += [OSError()] * (thread is reconciled)
        for person in (ADA, BEN):
            thread.decide("approved", by=person)
    reconciled.settle("give_up")
    public.send(signed.id, "signed", "Ada")
    work()
    pass_time(days=8)
    work()
    assert [thread.status for thread in (signed, lapsed, reconciled, expired)] == ["completed"] * 4
    vidima("case", "add", *(thread.id for thread in threads))
    result = vidima("eval", "orders")
    assert (result.exit_code, "4 passed" in result.stdout, "judged at" in result.stdout) == (0, True, False), (
        result.stdout
    )


def test_a_thread_with_no_outcome_yet_makes_no_case(desk, vidima):
    result = vidima("case", "add", start(desk.flow, text="Hello").id, "nonsense")
    assert (result.exit_code, EvalCase.objects.count()) == (1, 0)
    assert "no outcome" in result.stderr
    assert "There is no thread nonsense" in result.stderr


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("not json", "line 2: Invalid JSON"),
        ('{"name": "b", "input": {}, "expect": {"staus": "failed"}}', "line 2: expect.staus"),
        ('{"name": "a", "input": {}}', "also called 'a'"),
        ('{"name": "b\\u0000", "input": {}}', "printable"),
        ('{"name": "b", "input": {}, "flow": "other"}', "a case of 'other'"),
        ('{"name": "b", "input": {}, "format": 2}', "line 2: format"),
        ('{"name": "b", "input": ' + "[" * 5000, "line 2: Invalid JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_line_is_named_and_nothing_is_imported(desk, vidima, line, problem):
    result = vidima("case", "import", "desk", "-", input=f'{{"name": "a", "input": {{}}}}\n{line}\n')
    assert (result.exit_code, problem in result.stderr, EvalCase.objects.count()) == (1, True, 0), result.stderr


def test_erasing_a_thread_reaches_its_cases_and_results_and_its_file_cannot_bring_it_back(
    desk, waiting, vidima, evaluate, tmp_path
):
    waiting.decide("approved")
    other = run(desk.flow, text="Another matter.")
    vidima("case", "add", waiting.id, "--name", "anna-meier")
    vidima("case", "add", other.id)
    (path := tmp_path / "cases.jsonl").write_text(vidima("case", "export", "desk").stdout)
    evaluate()

    def stored():
        return str([list(model.objects.values()) for model in (EvalCase, EvalResult, Event)])

    assert "secret" in stored()
    assert vidima("erase", waiting.id, "--reason", "asked to").exit_code == 0
    assert ("secret" in stored(), "anna-meier" in stored(), "Another matter" in stored()) == (False, False, True)
    assert "was erased" in vidima("case", "import", "desk", path).stderr
    assert "was erased" in vidima("case", "add", waiting.id).stderr
    code, faults, _ = evaluate("--file", path)
    assert (code, "was erased" in faults[0]["not_run"], faults[1], "secret" in stored()) == (1, True, {}, False)
    assert vidima("verify").exit_code == 0
