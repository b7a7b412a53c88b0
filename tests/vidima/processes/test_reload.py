from urllib.request import urlopen

import pytest

from tests.installation import wait_until_gone
from tests.servers import wait_until
from vidima.processes import reloader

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


@pytest.mark.parametrize("home", ["shop", "."])
def test_a_flow_beside_or_in_the_home_is_watched_and_workspaces_are_not(configure, tmp_path, home):
    flow, written = tmp_path / "shop_flow.py", tmp_path / home / "workspaces" / "written.py"
    written.parent.mkdir(parents=True)
    configure(home=tmp_path / home, workspaces=None, flows=[str(flow)])
    edits = reloader.edits()
    written.touch()
    flow.touch()
    assert wait_until(lambda: next(edits), "the edit") == [flow]
