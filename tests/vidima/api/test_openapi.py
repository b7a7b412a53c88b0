import subprocess
import sys

import pytest
from playwright.sync_api import expect
from pydantic import JsonValue

import vidima
from tests import harness
from tests.vidima.api.callers import Caller
from tests.vidima.api.test_access import WHO_MAY
from vidima import END, START, Append, Flow, State
from workflow.web.permissions import ROLES

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "unsupported_method",
    "ignored_auth",
]
# Made-up names and ids would never get past a 404.
SETTINGS = """
[dictionaries.flows]
values = ["inbox"]
[dictionaries.digests]
values = ["{request.manifest_digest}"]

[parameters]
"path.thread_id" = "{waiting.id}"
"path.request_id" = "{request.id}"
"path.name" = "refunds"
"path.wait" = "arrival"
"body.flow" = {{ dictionary = "flows", probability = 0.8 }}
"body.manifest_digest" = {{ dictionary = "digests", probability = 0.8 }}

[[operations]]
include-operation-id = "cancel_thread"
parameters = {{ "path.thread_id" = "{spare.id}" }}

[[operations]]
include-operation-id = "follow_thread"
parameters = {{ "path.thread_id" = "{ended.id}" }}
"""


class Inbox(State):
    anything: Append[JsonValue]


def test_schemathesis_finds_no_server_error_and_no_breach_of_the_schema(
    live_server, person, refunds, configure, tmp_path
):
    configure(api_calls_per_minute=1_000_000)
    flow = Flow("inbox", Inbox)
    flow.chain(START, flow.wait("arrival", into=Inbox.anything), END)
    waiting, spare = harness.start(flow), harness.start(flow)
    ended = harness.start(flow)  # the stream of a live thread would stay open
    vidima.cancel(ended.id)
    settings = SETTINGS.format(request=refunds.waiting(), waiting=waiting, spare=spare, ended=ended)
    (tmp_path / "schemathesis.toml").write_text(settings)
    command = [
        *(sys.executable, "-m", "schemathesis.cli", "run", f"{live_server.url}/api/v1/openapi.json"),
        *("--header", f"Authorization: Bearer {Caller(person('ada', *ROLES)).secret}"),
        *("--checks", ",".join(CHECKS), "--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1"),
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Tested: {len(WHO_MAY)}" in result.stdout
    assert waiting.events("value.sent") and spare.status == "cancelled"


@pytest.mark.browser
@pytest.mark.sqlite
def test_the_reference_page_shows_every_operation_and_loads_nothing_from_elsewhere(live_server, page):
    loaded = []
    page.on("response", lambda response: loaded.append((response.url.startswith(live_server.url), response.ok)))
    page.goto(f"{live_server.url}/api/v1/docs")
    for name in WHO_MAY:
        expect(page.locator(f"#{name}")).to_be_visible()
    expect(page.locator("#start_thread")).to_contain_text("Idempotency-Key")
    page.locator("#start_thread").get_by_role("link", name="Summary").first.click()
    expect(page.locator(":target")).to_contain_text("branch_path")
    assert set(loaded) == {(True, True)}
