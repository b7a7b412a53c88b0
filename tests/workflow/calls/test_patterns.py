import pytest

from tests.harness import run
from vidima.examples.patterns import chain, evaluator, orchestrator, routing, sections, voting

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite]


def test_a_chain_asks_again_or_stops_at_its_checks(server):
    server.will('["cost", "speed"]', "word " * 300, "A note.", '["cost"]')
    good, thin = run(chain.flow, subject="trams"), run(chain.flow, subject="nothing")
    assert (good.state["text"], "- cost\\n- speed" in server.seen[1].text) == ("A note.", True)
    assert (thin.status, thin.path, len(server.seen)) == ("failed", ["outline"], 4)


def test_routing_keeps_the_models_reason_on_the_transition(server):
    server.will('{"reason": "It names an error.", "desk": "technical"}', "1. Restart.")
    thread = run(routing.flow, text="Error 12")
    assert (thread.path, thread.moves[1].because) == (["sort", "technical"], "It names an error.")


def test_sections_are_put_together_in_order(server):
    server.will(lambda seen: "Risky." if "wrong" in seen.text else "Cheap.")
    assert run(sections.flow, proposal="Trams").state["report"] == "For: Cheap.\n\nAgainst: Risky."


def test_voting_records_the_split_and_takes_dissent_to_a_person(server):
    server.will('"spam"', '"fine"', '"spam"')
    divided, agreed = run(voting.flow, comment="Buy now"), run(voting.flow, comment="Buy now!!!")
    assert (divided.status, divided.state["split"]) == ("waiting_for_human_review", {"spam": 2, "fine": 1})
    assert (agreed.status, agreed.moves[-1].because) == ("completed", "The votes were 3 spam.")
    assert [seen.body["seed"] for seen in server.seen[:3]] == [1, 2, 3]


def test_an_orchestrator_gets_a_worker_for_each_part_up_to_its_limit(server):
    server.will('{"parts": ["1", "2", "3", "4", "5", "6"]}', '{"parts": ["How?", "Why?"]}', "So.", "Thus.", "All told.")
    thread = run(orchestrator.flow, question="Trams?")
    assert (thread.state["notes"], thread.state["answer"]) == (["So.", "Thus."], "All told.")


def test_the_evaluator_sees_only_the_text_and_the_contract(server):
    server.will("Too long.", '{"faults": ["two words"]}', "Short.", '{"faults": []}')
    thread = run(evaluator.flow, brief="A secret brief", contract="One word")
    assert (thread.status, thread.state["text"], "two words" in server.seen[2].text) == ("completed", "Short.", True)
    assert ["A secret brief" in seen.text for seen in server.seen] == [True, False, True, False]


def test_the_optimiser_stops_at_its_cap(server):
    server.will(lambda seen: '{"faults": ["no"]}' if "response_format" in seen.body else "Again.")
    assert run(evaluator.flow, brief="x", contract="y").reason == "write reached its cap of 3 visits"
