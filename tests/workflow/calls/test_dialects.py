"""Where providers and servers differ: the API, the token limit, schemas, reasoning, and how a reply ends."""

import socket
from datetime import timedelta
from decimal import Decimal

import pytest
from pydantic import BaseModel

from audit.replay import replay, transcript_of
from tests.harness import run, start, work
from tests.workflow.agents.test_agent import Desk
from tests.workflow.calls import wire
from tests.workflow.calls.flows import SAY, ask, flow_of, request_of, statuses
from tests.workflow.calls.server import MODELS, Refuse
from tests.workflow.calls.wire import Say
from vidima import Budget, Model, Price, TryLater
from workflow.calls import models, providers
from workflow.calls.endpoints import URL_VARIABLES
from workflow.calls.errors import CallFailed
from workflow.calls.messages import Conversation, Message
from workflow.calls.model_call import ModelCall
from workflow.machine.reasons import Code, code_of
from workflow.store import blobs

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite, pytest.mark.filterwarnings("ignore:Model .* is deprecated")]

PRICE = Price(input="1", output="2")
LOOKS_UP = Say("", calls=[("balance", {"account": "a"})], signature="c2lnbmVk")
HELLO = Conversation("say", (Message(role="user", text="Hello."),))


class Refund(BaseModel):
    usd: Decimal = Decimal(0)


@pytest.fixture(autouse=True)
def _nothing_is_known_of_the_server():
    providers._accepted_dialects.clear()  # an earlier test's server may have had the same port


def hosted(server, name, **settings):
    return Model(name, base_url=f"{server.url}/v1", price=PRICE, **settings)


def chat_reply(say, **members):
    body = wire.openai(say)
    body["choices"][0]["message"] |= members
    return body


def paths(server):
    return [seen.path.removeprefix("/v1/") for seen in server.seen]


def test_an_openai_reasoning_model_uses_tools_through_the_responses_api(server):
    server.will(LOOKS_UP, Say("You have $12.", tokens=(100, 30), cached=40, reasoning=20))
    thread = run(Desk(Model("openai:gpt-5.4", thinking="low")).flow)
    first, second = (seen.body for seen in server.seen)
    assert (thread.state["answer"], paths(server)) == ("You have $12.", ["responses"] * 2)
    assert (first["store"], first["max_output_tokens"], first["reasoning"]["effort"]) == (False, 20_000, "low")
    assert "reasoning.encrypted_content" in first["include"]
    reasoning, call, result = second["input"][-3:]
    assert (reasoning["encrypted_content"], call["call_id"], result["call_id"]) == ("c2lnbmVk", "call_0", "call_0")
    assert thread.calls()[-1].usage == {"cached_tokens": 40, "reasoning_tokens": 20}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Say("", ending="length", tokens=(10, 900), reasoning=900), "reasoning took 900 tokens, so raise `max_tokens`"),
        (Say("{}", ending="filter"), "filtered"),
        (Say("", ending="refusal"), "refusal"),
        (Say("{}", finish_reason="steered"), "finish reason was steered"),
    ],
)
def test_an_incomplete_response_is_paid_for_and_not_used(server, reply, cause):
    server.will(reply)
    thread = ask(Model("openai:o3"), output=Refund, attempts=1)
    assert (statuses(thread), cause in thread.reason, thread.output_tokens) == (["failed"], True, reply.tokens[1])
    assert server.seen[0].body["text"]["format"]["type"] == "json_schema"


def test_a_server_without_the_responses_api_gets_chat_completions(server):
    server.will(lambda seen: Refuse(404) if seen.path.endswith("/responses") else "Hello.")
    assert [statuses(ask(Model("openai:o3"))) for _ in range(2)] == [["completed"]] * 2
    assert paths(server) == ["responses", "chat/completions", "chat/completions"]


def test_a_gateway_that_asks_for_the_responses_api_gets_it(server):
    said = "Function tools with reasoning_effort are not supported in /v1/chat/completions. Use /v1/responses instead."
    server.will(Refuse(400, said), "Done.")
    assert run(Desk(hosted(server, "gpt-5.4", thinking="low")).flow).state["answer"] == "Done."
    assert paths(server) == ["chat/completions", "responses"]


@pytest.mark.parametrize(("name", "requests"), [("o4-mini", 1), ("our-deployment", 2)])
def test_a_model_that_refuses_max_tokens_gets_the_other_name(server, name, requests):
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    server.will(lambda seen: Refuse(400, said) if "max_tokens" in seen.body else "Hello.")
    assert statuses(ask(hosted(server, name, max_tokens=77))) == ["completed"]
    assert (len(server.seen), server.seen[-1].body["max_completion_tokens"]) == (requests, 77)


@pytest.mark.parametrize(("name", "requests"), [("openai:gpt-4-turbo", 2), ("deepseek-chat", 3)])
def test_a_model_without_structured_output_is_told_the_schema(server, name, requests):
    refusal = Refuse(400, "This response_format type is unavailable now")
    server.will(lambda seen: refusal if "response_format" in seen.body else '{"usd": 5}')
    model = Model(name) if ":" in name else hosted(server, name)
    for _ in range(2):
        thread = run(flow_of(lambda ctx: str(ctx.ask(SAY, {"what": "it"}, output=Refund, model=model).usd)))
        assert (thread.state["value"], statuses(thread)) == ("5", ["completed"])
    assert len(server.seen) == requests
    assert all('"usd"' in seen.body["messages"][0]["content"] for seen in server.seen)


def test_gemma_is_not_held_to_json(server):
    refusal = Refuse(400, "JSON mode is not enabled for models/gemma-3-27b-it")
    server.will(lambda seen: refusal if "responseMimeType" in seen.text else '{"value": [1]}')
    assert ask(Model("google:gemma-3-27b-it"), output=list[int]).state["value"] == [1]


def read(text, output=Refund):
    return ModelCall(SAY, HELLO.messages, Model("m"), output).value_of(text.encode())


@pytest.mark.parametrize(
    "text",
    [
        'Here it is, {name}:\n```JSON\n{"usd": 5}\n```\nSee [1] and [the policy].',
        'I would refund {"usd": 5}. That is {"usd":5}.',
        '\N{BYTE ORDER MARK}{"usd": 5}',
        '`{"usd": 5}`',
        '<answer>{"usd": 5, "why": "a } and ``` in text"}</answer>',
        '{"answer": {"usd": 5}}',
    ],
)
def test_one_clear_json_answer_is_taken_however_it_is_wrapped(text):
    assert read(text) == Refund(usd=5)


@pytest.mark.parametrize(
    ("text", "output"),
    [
        ('Either {"usd": 5} or {"usd": 50}.', Refund),
        ('{"earlier": {"usd": 5}, "usd": ', Refund),
        ("{'lines': [5, 6]}", list[int]),
        ("I cannot say [1].", list[int]),
        ("It is not 5.", int),
        pytest.param("[" * 100_000, list[int], id="nested"),
    ],
)
def test_an_unclear_answer_is_not_guessed(text, output):
    with pytest.raises(ValueError, match="Invalid JSON"):
        read(text, output)


def test_a_wrapped_answer_that_is_no_object_is_found_too(server):
    server.will('Sure!\n```json\n{"value": [1, 2]}\n```', 'It is:\n```json\n"a"\n```')
    assert (ask(output=list[int]).state["value"], ask(output=str | None).state["value"]) == ([1, 2], "a")


@pytest.mark.parametrize(
    ("model", "max_tokens"),
    [
        (Model("openai:gpt-4o-mini"), 1024),
        (Model("anthropic:claude-haiku-4-5"), 1024),
        (Model("llama3.2"), 1024),
        (Model("openai:o3", max_tokens=50), 50),
        (Model("openai:gpt-5-mini"), 20_000),
        (Model("anthropic:claude-opus-5"), 20_000),
        (Model("google:gemini-2.5-pro"), 20_000),
        (Model("Qwen/Qwen3-8B"), 20_000),
    ],
)
def test_the_default_limit_leaves_room_for_reasoning(model, max_tokens):
    assert model.max_tokens == max_tokens


def test_anthropics_thinking_budget_fits_the_default_limit(server):
    (call,) = ask(Model(MODELS["anthropic"], thinking="high")).calls()
    body = server.seen[0].body
    assert call.status == "completed"
    assert body["thinking"]["budget_tokens"] < body["max_tokens"] == call.settings["max_tokens"] < call.reserved_tokens


def test_a_call_made_under_the_lower_default_is_reused_and_replayed(server, monkeypatch):
    def asks(ctx):
        said = ctx.ask(SAY, {"what": "hello"}, model=Model("openai:o3"))
        if ctx.attempt == 1:
            raise TryLater("Not yet.", seconds=60)
        return said

    flow = flow_of(asks, budget=Budget(tokens=5_000))
    with monkeypatch.context() as then:
        then.setattr(models, "REASONING_MAX_TOKENS", 1024)
        thread = start(flow)
        work(skip_backoffs=False)
    work()
    assert (thread.status, statuses(thread), len(server.seen)) == ("completed", ["completed", "reused"], 1)
    assert request_of(thread, 2)["settings"] == {"max_tokens": 1024}
    assert replay(transcript_of(thread.id), flow).difference is None


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_text_goes_back_with_the_tools_results(server, field):
    server.will(chat_reply(LOOKS_UP, **{field: "I should look."}), chat_reply(Say("Done."), **{field: "So."}))
    thread = run(Desk(hosted(server, "deepseek-flash")).flow)
    turn = server.seen[1].body["messages"][-2]
    assert (thread.state["answer"], turn[field], turn["content"]) == ("Done.", "I should look.", None)


@pytest.mark.parametrize(
    ("content", "members", "text"),
    [
        ("Your log has <think>a</think>, so remove <think>.", {}, None),
        ("<think> is a tag.", {}, None),
        ("<think>\nHm.\n</think>\n\nRemove <think>a</think>.", {}, "Remove <think>a</think>."),
        ("<think>a</think> is the tag.", {"reasoning_content": "Hm."}, None),
    ],
)
def test_only_a_block_that_opens_a_reply_is_reasoning(server, content, members, text):
    server.will(chat_reply(Say(content), **members))
    thread = ask()
    assert thread.state["value"] == blobs.read_text(thread.id, thread.calls()[0].reply_ref) == (text or content)


@pytest.mark.filterwarnings("ignore")  # an SDK's, about the unknown value
def test_an_unknown_finish_reason_is_no_success(server, model):
    server.will(Say("Half of it", finish_reason="out_of_patience"))
    thread = ask(model, attempts=1)
    (call,) = thread.calls()
    assert (call.status, call.finish_reason.lower(), call.output_tokens) == ("failed", "out_of_patience", 5)
    assert "finish reason was out_of_patience" in thread.reason.lower()


def test_another_word_for_stop_is_a_success(server):
    server.will(Say(finish_reason="eos"))
    assert statuses(ask()) == ["completed"]


def test_a_prompt_that_the_server_cut_fails_at_once_with_what_it_read(server):
    server.will(Say(tokens=(6500, 5)), Say(tokens=(2050, 5)))
    flow = flow_of(lambda ctx: ctx.ask(SAY, {"what": "the contract says so, " * 1250}))
    whole, cut = run(flow), run(flow)
    (call,) = cut.calls()
    assert (whole.status, cut.status, call.input_tokens, call.cost_nanos) == ("completed", "failed", 2050, 2_060_000)
    assert "read 2,050 tokens of at least 4,000; shorten it, or raise the server's context length" in cut.reason
    assert replay(transcript_of(cut.id), flow).difference is None


def test_gemini_does_not_continue_a_reply_in_a_request_of_its_own(server):
    unfinished = wire.google(Say("The first half", finish_reason="CONTINUATION", tokens=(10, 50)))
    unfinished["candidates"][0]["continuationToken"] = "dG9rZW4="
    server.will(unfinished, " and the second.")
    thread = ask(Model(MODELS["google"]), attempts=1)
    assert (len(server.seen), statuses(thread), thread.output_tokens) == (1, ["failed"], 50)
    assert "cut off" in thread.reason


def test_a_request_that_its_sdk_cannot_build_costs_nothing(server, model):
    history = [Message(role="assistant", tool_calls=[{"tool": "a", "arguments": {}}], signed_reasoning="{}")]
    thread = run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "it"}, model=model, history=history)))
    (call,) = thread.calls()
    assert (call.status, call.reason, call.cost_nanos, server.seen) == ("failed", "could not be made", 0, [])


def test_a_fault_in_the_sdks_own_environment_costs_nothing(server, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "\N{LEFT DOUBLE QUOTATION MARK}org")
    thread = ask(Model("openai:gpt-4o-2024-08-06"))
    providers._client.cache_clear()
    assert (statuses(thread), thread.cost_nanos, server.seen) == (["failed"], 0, [])


def test_a_request_that_times_out_in_the_handshake_was_not_sent(server):
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(CallFailed) as failure:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/v1"
        Model("m", base_url=url, timeout=timedelta(seconds=0.1)).complete(HELLO)
    reply = failure.value.reply
    assert (reply.status, code_of(reply.reason), reply.cost_nanos) == ("failed", Code.UNREACHABLE, 0)


def test_an_empty_url_variable_means_the_providers_own_address(model, monkeypatch):
    monkeypatch.setenv(URL_VARIABLES[model.provider], "")
    address = providers._address(model)
    dialect = providers._usual_dialect(address, model.bare_name)
    client = providers._client(address, model.bare_name, dialect, providers._connections().http)  # nothing is sent
    assert client.base_url.startswith("https://")


def test_an_unreachable_server_is_named_without_the_rest_of_its_url():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(CallFailed) as failure:
            providers.complete(Model("small", base_url=f"http://{host}/a-secret/v1"), HELLO)
    assert failure.value.reply.error == f"small at {host} could not be reached"


def test_commentary_is_not_part_of_the_final_answer(server):
    reply = wire.responses(Say("Dear Ada"))
    (comment,) = wire.responses(Say("I will draft it."))["output"]
    reply["output"] = [{**comment, "id": "m0", "phase": "commentary"}, {**reply["output"][0], "phase": "final_answer"}]
    server.will(reply)
    assert ask(Model("openai:gpt-5.4")).state["value"] == "Dear Ada"
