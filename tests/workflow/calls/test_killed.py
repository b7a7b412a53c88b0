from pathlib import Path

import pytest

from tests.servers import wait_until
from tests.workflow.calls.server import MODELS
from tests.workflow.calls.wire import Say


def kill_and_finish(installation, server, flow):
    installation.use_flows(Path(__file__).with_name("killed.py"))
    installation.environment |= server.environment
    installation.migrate()
    worker = installation.spawn("worker", "--workers", 1)
    thread = installation.start(flow, {"models": list(MODELS.values())})
    wait_until((installation.directory / "standing").exists, "the worker to get there")
    installation.crash(worker)
    seen_before = len(server.seen)
    installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    installation.wait_until_settled()
    return seen_before, installation.show(thread)


@pytest.mark.sqlite
def test_killed_between_its_second_and_third_call_a_node_sends_each_once(installation, server):
    server.will("one", "two", "three", "too many")
    seen_before, thread = kill_and_finish(installation, server, "three")
    assert (seen_before, thread["state"]["answer"]) == (2, "one two three")
    assert [f"Say {n}." in seen.text for n, seen in enumerate(server.seen)] == [True] * 3
    assert [step["status"] for step in thread["steps"]] == ["crashed", "completed"]
    assert thread["cost"]["model_input_tokens"] == 30


@pytest.mark.sqlite
def test_killed_in_the_middle_of_its_loop_an_agent_sends_each_once(installation, server):
    server.will(*(Say("", calls=[("note", {"number": n})]) for n in (1, 2, 3)), "Done.")
    seen_before, thread = kill_and_finish(installation, server, "looping")
    assert (seen_before, thread["state"]["answer"]) == (2, "Done.")
    assert [len(seen.body["messages"]) for seen in server.seen] == [1, 3, 5, 7]
    assert (installation.directory / "notes").read_text() == "123"
    assert [step["node"] for step in thread["steps"] if step["status"] == "crashed"] == ["agent.note"]
