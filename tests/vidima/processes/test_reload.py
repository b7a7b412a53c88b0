from urllib.request import urlopen

import pytest

from tests.installation import wait_until_gone
from tests.servers import wait_until

FLOW = """
import words
from vidima import END, START, Flow, Replace, State

class Greeting(State):
    text: Replace[str]

flow = Flow("greetings", Greeting)

@flow.pure(writes=[Greeting.text])
def greet(state, ctx):
    return Greeting.text.set(words.TEXT)

flow.chain(START, greet, END)
flow.schedule(words.TEXT, "0 0 29 2 *")
"""


@pytest.mark.sqlite
def test_an_edit_is_picked_up_and_a_broken_one_is_shown(installation):
    def wait_for_schedule(name):
        stored = "SELECT name FROM vidima_workflow_storedschedule"
        wait_until(lambda: installation.query(stored) == [(name,)], "the sweeper to load the code")

    (installation.directory / "greetings.py").write_text(FLOW)
    words = installation.directory / "words.py"
    words.write_text("TEXT = 'one'")
    installation.use_flows("greetings.py")
    installation.migrate()
    up = installation.up("--reload")
    wait_for_schedule("one")
    [worker] = wait_until(lambda: [child for child in up.popen.children() if child.children()], "the worker's pool")

    words.write_text("TEXT = (")
    wait_until(lambda: "Not reloaded" in up.stderr, "the error")
    assert "SyntaxError" in up.stderr and worker.is_running()
    assert urlopen(f"{installation.url}/healthz").status == 200

    words.write_text("TEXT = 'two'")
    wait_until(lambda: "Reloaded" in up.stderr, "the reload")
    wait_until_gone([worker])
    assert installation.show(installation.start("greetings", {}, "--wait"))["state"]["text"] == "two"
    wait_for_schedule("two")
    assert urlopen(f"{installation.url}/healthz").status == 200
