"""Under `vidima up`, with a model on loopback that writes each piece only once the last has been seen."""

import json
import re
import sys
import threading
from pathlib import Path

import pytest
import urllib3
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.installation import Process
from tests.workflow.calls.server import ModelServer
from tests.workflow.calls.streams import Stream
from tests.workflow.web.people import PASSWORD

HERE = Path(__file__).parent


def events_in(response):
    for line in response:
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))


def lines_of(url, token, last=""):
    headers = {"Authorization": f"Bearer {token}", "Last-Event-ID": last}
    response = urllib3.request("GET", url, headers=headers, preload_content=False, timeout=90)
    return (line for chunk in response.read_chunked() for line in chunk.splitlines())


@pytest.mark.browser
def test_a_program_the_api_and_the_page_get_text_while_the_model_writes(installation, page):
    first_seen, second_seen = threading.Event(), threading.Event()
    with ModelServer() as server:
        server.will(Stream("Because ", first_seen, "<i>so</i>", second_seen, "."))
        installation.environment |= {"VIDIMA_MODEL": "small", "VIDIMA_MODEL_URL": f"{server.url}/v1"}
        installation.environment["VIDIMA_LEASE_SECONDS"] = "60"
        installation.use_flows(HERE / "chat.py")
        installation.migrate()
        installation.run("user", "add", "otto", "--role", "operator", "--password-stdin", input=PASSWORD)
        token = installation.run("token", "add", "otto").stdout.strip()
        up = installation.up()
        program = Process([sys.executable, HERE / "follow.py"], installation.home / "log", env=installation.environment)
        installation.processes.append(program)

        thread_id = program.wait_for_output(r"started (\S+)\n")[1]
        program.wait_for_output("text 'Because '")
        url = f"{installation.url}/api/v1/threads/{thread_id}/events"
        stream = events_in(lines_of(url, token))
        first = next(event for event in stream if event["text"])
        sign_in(page, f"{installation.url}/threads/{thread_id}/", "otto", PASSWORD)
        expect(page.locator("[data-call]")).to_have_text("Because ")

        first_seen.set()
        assert (second := next(stream))["text"] == "<i>so</i>"
        expect(page.locator("[data-call]")).to_have_text("Because <i>so</i>")
        program.wait_for_output("text '<i>so</i>'")

        up.child("web").terminate()  # it ends its streams and stops, and `up` starts another
        assert list(stream) == []
        second_seen.set()
        rest = list(events_in(lines_of(url, token, last=first["cursor"])))
        assert rest[0] == second and "".join(event["text"] for event in rest) == "<i>so</i>."
        assert rest[-1]["status"] == "completed"

        program.wait_for_output(re.escape("result Answer(text='Because <i>so</i>.')"))
        assert re.findall("text '(.*)'\n", program.stdout) == ["Because ", "<i>so</i>", "."]
        assert "ended with status 0" in up.stderr and "ERROR" not in up.stderr
