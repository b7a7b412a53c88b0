"""Real processes, with a model on loopback that writes each piece only once the last has been seen."""

import json
import re
import sys
import threading
from copy import copy
from pathlib import Path

import pytest
import urllib3
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.servers import accepts_connections, wait_until
from tests.workflow.calls.server import ModelServer
from tests.workflow.calls.streams import Stream
from tests.workflow.web.people import PASSWORD

HERE = Path(__file__).parent


def serve(installation):
    web = installation.spawn("web", "--port", 0, "--threads", 1)  # which an open stream must leave free
    port = int(web.wait_for_output(r"port (\d+)\n")[1])
    wait_until(lambda: accepts_connections(port), "the web process")
    return web, f"http://127.0.0.1:{port}"


def follow(site, thread_id, token, last=""):
    url = f"{site}/api/v1/threads/{thread_id}/events"
    headers = {"Authorization": f"Bearer {token}", "Last-Event-ID": last}
    for line in urllib3.request("GET", url, headers=headers, preload_content=False, timeout=90):
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))


@pytest.mark.browser
@pytest.mark.sqlite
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
        for command in ("worker", "sweeper"):
            installation.spawn(command)
        web, site = serve(installation)
        caller = copy(installation)
        caller.command = [sys.executable, HERE / "follow.py"]
        program = caller.spawn("Why?")

        thread_id = program.wait_for_output(r"started (\S+)\n")[1]
        program.wait_for_output("text 'Because '")
        stream = follow(site, thread_id, token)
        first = next(event for event in stream if event["text"])
        sign_in(page, f"{site}/threads/{thread_id}/", "otto", PASSWORD)
        expect(page.locator("[data-call]")).to_have_text("Because ")

        first_seen.set()
        assert (second := next(stream))["text"] == "<i>so</i>"
        expect(page.locator("[data-call]")).to_have_text("Because <i>so</i>")
        program.wait_for_output("text '<i>so</i>'")

        assert (web.stop(), list(stream), web.stderr) == (0, [], "")
        _, site = serve(installation)
        second_seen.set()
        rest = list(follow(site, thread_id, token, last=first["cursor"]))
        assert rest[0] == second and "".join(event["text"] for event in rest) == "<i>so</i>."
        assert rest[-1]["status"] == "completed"

        program.wait_for_output(re.escape("result Answer(text='Because <i>so</i>.')"))
        assert re.findall("text '(.*)'\n", program.stdout) == ["Because ", "<i>so</i>", "."]
