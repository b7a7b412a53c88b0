"""`/mcp`, through the official client and the site's own ASGI application."""

import asyncio
import json
from contextlib import asynccontextmanager
from decimal import Decimal
from uuid import UUID

import httpx2
import pytest
from django.core.handlers.wsgi import WSGIHandler
from django.db import connections
from django.test import Client as Browser
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError

from tests.vidima.api.callers import problem
from tests.workflow.web.refunds import answer, moved_on
from vidima import END, START, Append, Flow, Input, State
from vidima.api import mcp_tools
from vidima.processes.gateway import Gateway
from vidima.tokens import revoke_token
from workflow.machine.enums import PROGRAM
from workflow.models import Event, Thread
from workflow.runtime.registry import add_flow
from workflow.store.offload import offload
from workflow.store.queries import state_of

pytestmark = pytest.mark.sqlite

READING = {"get_thread", "list_threads"}


class Survey(State):
    """Asks a customer for a score."""

    idempotency_key: Input[str]
    score: Append[int]


@asynccontextmanager
async def connected(program, mode="auto"):
    """The site has one thread for its views, so a call that held it while waiting would block the next."""
    site = Gateway(WSGIHandler(), threads=1)
    headers = {"Authorization": f"Bearer {program.secret}"}
    async with (
        httpx2.AsyncClient(transport=httpx2.ASGITransport(site), headers=headers) as http,
        Client(streamable_http_client("http://testserver/mcp", http_client=http), mode=mode) as client,
    ):
        yield client
    await asyncio.wrap_future(site._threads.submit(connections.close_all))


async def result_of(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    assert json.loads(result.content[0].text) == result.structured_content
    return result.structured_content


async def refusal_of(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error
    return result.content[0].text


def post(program, body, **headers):
    """As a host site's WSGI server would be called."""
    headers |= {"Accept": "application/json, text/event-stream"}
    headers |= {"Authorization": f"Bearer {program.secret}"} if program else {}
    return Browser(enforce_csrf_checks=True).post("/mcp", body, "application/json", headers=headers)


def calling(tool, arguments):
    """`arguments` is JSON text, so that a test can send what Python would not write."""
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": None}}
    return json.dumps(call).replace("null", arguments)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_an_agent_starts_and_follows_a_thread_that_a_person_approves(
    caller, refunds, person, client_of, mode, monkeypatch
):
    program, reviewer = caller("bot", "operator", "reviewer"), client_of(person("ada", "reviewer"))
    waits, real_wait = [], mcp_tools.Wait
    monkeypatch.setattr(mcp_tools, "Wait", lambda *parts: waits.append(parts) or real_wait(*parts))

    async def changed_by(client, action, **arguments):
        waits.clear()
        following = asyncio.create_task(result_of(client, "get_thread", wait_seconds=50, **arguments))
        while not (waits or following.done()):
            await asyncio.sleep(0.01)
        await result_of(client, "list_threads")
        return await offload(action), await following

    async def main():
        async with connected(program, mode) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert {name for name in tools if not name.startswith("start_")} == {
                *READING,
                "send_value",
                "cancel_thread",
            }
            schema = tools["start_refunds"].input_schema
            assert (schema["required"], schema["properties"]["text"]["description"]) == (
                ["text"],
                "What the customer wrote.",
            )

            inputs = {"text": "Charged twice.", "idempotency_key": "ticket-1"}
            id = (await result_of(client, "start_refunds", **inputs))["id"]
            assert (await result_of(client, "start_refunds", **inputs))["id"] == id
            request, thread = await changed_by(client, lambda: moved_on(UUID(id)), thread_id=id)
            assert (thread["status"], thread["state"]["offer"]["refund_usd"]) == ("waiting_for_human_review", "20")

            # The account is a reviewer, and the gate takes tokens.
            assert "no wait called" in await refusal_of(
                client, "send_value", thread_id=id, wait="sign_off", value="approved"
            )
            with pytest.raises(MCPError, match="no such tool"):
                await client.call_tool("decide_request", {"outcome": "approved"})
            assert refunds.paid == []

            await changed_by(
                client, lambda: answer(reviewer, request, "approved"), thread_id=id, while_status=thread["status"]
            )
            _, thread = await changed_by(client, lambda: moved_on(UUID(id)), thread_id=id)
            assert (thread["status"], thread["outcome"], len(refunds.paid)) == ("completed", "approved", 1)

    asyncio.run(main())
    assert Thread.objects.get().started_by_name == "bot"


def test_values_cancels_pages_and_bad_arguments(operator, refunds):
    flow = Flow("survey.v\N{LATIN SMALL LETTER E WITH ACUTE}", Survey)
    flow.chain(START, flow.wait("scored", into=Survey.score), END)
    add_flow(flow)

    async def main():
        async with connected(operator) as client:
            [tool] = [tool for tool in (await client.list_tools()).tools if tool.name.startswith("start_survey_v__")]
            assert tool.description.endswith("Asks a customer for a score.")
            first, second = [(await result_of(client, tool.name, idempotency_key="an input"))["id"] for _ in range(2)]

            value = {"thread_id": first, "wait": "scored", "idempotency_key": "once"}
            assert "value: " in await refusal_of(client, "send_value", value="many", **value)
            assert [(await result_of(client, "send_value", value=5, **value))["is_new"] for _ in range(2)] == [
                True,
                False,
            ]
            assert (await result_of(client, "cancel_thread", thread_id=second))["status"] == "cancelled"

            page = await result_of(client, "list_threads", limit=1)
            rest = await result_of(client, "list_threads", limit=1, after=page["after"])
            assert ({page["items"][0]["id"], rest["items"][0]["id"]}, rest["after"]) == ({first, second}, None)

            assert (await refusal_of(client, "start_refunds", text="Hi.", amount_usd="lots")).startswith("amount_usd: ")
            assert (await refusal_of(client, "get_thread", thread_id="7")).startswith("thread_id: ")
            assert (await refusal_of(client, "get_thread", thread_id=first, wait_seconds=999)).startswith(
                "wait_seconds"
            )

    asyncio.run(main())
    assert Thread.objects.count() == 2


def test_a_reader_can_only_read_and_an_auditors_read_is_recorded(caller, refunds):
    auditor, thread_id = caller("audrey", "auditor"), str(refunds.start())

    async def main():
        async with connected(auditor) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == READING
            assert await refusal_of(client, "start_refunds", text="Hi.") == "This needs the role operator."
            assert await refusal_of(client, "cancel_thread", thread_id=thread_id) == "This needs the role operator."
            assert (await result_of(client, "get_thread", thread_id=thread_id, wait_seconds=0.05))["state"]["text"]

    asyncio.run(main())
    assert [thread.status for thread in Thread.objects.all()] == ["running"]
    assert Event.objects.get(kind="content.read").data["thread"] == thread_id


def test_a_token_without_a_readers_role_cannot_connect(caller):
    async def main(program):
        async with connected(program) as client:
            await client.list_tools()

    reviewer = caller("rita", "reviewer", "metadata_auditor")
    with pytest.RaisesGroup(MCPError, flatten_subgroups=True, allow_unwrapped=True):
        asyncio.run(main(reviewer))
    assert problem(post(reviewer, calling("list_threads", "{}")), 403).startswith("This needs the role operator")


def test_the_apis_guards_apply(operator, refunds, configure, slow_clock):
    listing = calling("list_threads", "{}")
    assert "Bearer" in problem(post(None, listing), 401)
    assert "another site" in problem(post(operator, listing, Origin="https://elsewhere.example"), 403)
    assert "POST" in problem(operator.get("/mcp"), 405)
    assert post(operator, "{").status_code == 400
    assert post(operator, calling("start_refunds", '{"text": "Hi.", "amount_usd": NaN}')).status_code in (200, 400)
    configure(max_request_bytes=10)
    problem(post(operator, listing), 413)
    configure(api_calls_per_minute=1)
    operator.get("flows")
    assert "calls a minute" in problem(post(operator, listing), 429)
    assert not Thread.objects.exists()


def test_a_long_decimal_keeps_its_digits(operator, refunds):
    post(operator, calling("start_refunds", '{"text": "Hi.", "amount_usd": 12345678901234567.891}'))
    assert Decimal(state_of(Thread.objects.get())["amount_usd"]) == Decimal("12345678901234567.891")


def test_a_token_that_is_revoked_during_a_wait_gets_no_state(operator, refunds):
    thread_id = refunds.start()
    waiting = post(operator, calling("get_thread", json.dumps({"thread_id": str(thread_id), "wait_seconds": 50})))
    revoke_token(operator.token, by=PROGRAM)
    moved_on(thread_id)
    result = json.loads(b"".join(waiting))["result"]
    assert (result["isError"], result["content"][0]["text"]) == (True, "This token is revoked.")


def test_a_subscription_is_refused_since_it_would_hold_a_thread(operator):
    meta = {"io.modelcontextprotocol/protocolVersion": "2026-07-28", "io.modelcontextprotocol/clientCapabilities": {}}
    params = {"_meta": meta, "notifications": {"toolsListChanged": True}}
    listen = {"jsonrpc": "2.0", "id": 1, "method": "subscriptions/listen", "params": params}
    headers = {"MCP-Protocol-Version": "2026-07-28", "Mcp-Method": "subscriptions/listen"}
    assert post(operator, listen, **headers).json()["error"]["code"] == types.METHOD_NOT_FOUND
