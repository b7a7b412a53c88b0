from typing import Literal

import pytest
from pydantic import BaseModel

from tests.harness import run
from tests.workflow.calls.flows import SAY, ask, flow_of, request_of, statuses
from tests.workflow.calls.server import KEY, MODELS, Refuse
from tests.workflow.calls.wire import Say
from vidima import Attachment, FlowError, Message, Model, Prompt
from workflow.calls import model_call
from workflow.store import blobs

pytestmark = [pytest.mark.django_db, pytest.mark.sqlite]


class City(BaseModel):
    name: str
    people: int


def test_a_call_is_on_record_in_full(server, provider):
    server.will(Say("Hi there.", tokens=(12, 3)))
    thread = ask(Model(MODELS[provider], max_tokens=77, temperature=0.25, stop_sequences=["THE END"]))
    (call,), (seen,) = thread.calls(), server.seen
    assert thread.state["value"] == blobs.read_text(thread.id, call.reply_ref) == "Hi there."
    assert (call.model, call.answered_by, call.finish_reason) == (MODELS[provider], "the-snapshot", "stop")
    assert (call.input_tokens, call.output_tokens, call.estimated) == (12, 3, False)
    assert call.settings == {"max_tokens": 77, "temperature": "0.25"}
    assert call.finished_at > call.started_at
    assert request_of(thread) == {
        "format": 1,
        "model": MODELS[provider],
        "settings": {"max_tokens": 77, "stop_sequences": ["THE END"], "temperature": 0.25},
        "messages": [{"role": "user", "text": "Say hello."}],
        "output": None,
    }
    assert all(sent in seen.text for sent in ("Say hello.", "77", "THE END"))
    assert "0.25" in seen.text or provider == "google"  # pydantic-ai leaves it out for a Gemini model that ignores it
    assert any(KEY in value for value in seen.headers.values())


def test_instructions_history_and_files_reach_the_provider(server, model, provider, tmp_path):
    prompt = Prompt("read", "What is in these?", system="Answer in {{ language }}.", version="1")
    history = [Message(role="user", text="Earlier question"), Message(role="assistant", text="Earlier answer")]
    (tmp_path / "bill.pdf").write_bytes(b"%PDF-1.4 abc")
    files = [Attachment.of(b"PNG of a cat", "image/png"), Attachment.from_file(tmp_path / "bill.pdf")]
    values = {"language": "Welsh"}
    thread = run(flow_of(lambda ctx: ctx.ask(prompt, values, model=model, history=history, attachments=files)))
    seen, stored = server.seen[0], request_of(thread)["messages"]
    assert [message["role"] for message in stored] == ["system", "user", "assistant", "user"]
    assert stored[3]["attachments"][1]["value"]["sha256"] == files[1].sha256
    where = {"openai": lambda: seen.body["messages"][0], "anthropic": lambda: seen.body["system"]}
    assert "Answer in Welsh." in str(where.get(provider, lambda: seen.body["systemInstruction"])())
    order = [seen.text.index(text) for text in ("Earlier question", "Earlier answer", "What is in these?")]
    assert order == sorted(order)
    assert all(file.base64 in seen.text and file.media_type in seen.text for file in files)
    assert thread.calls()[0].reserved_tokens > 250_000


def test_a_text_file_and_one_over_the_limit_of_a_value_reach_the_provider(server, model):
    files = [Attachment.of(b"sku,count", "text/plain"), Attachment.of(b"%PDF-" + bytes(2**22), "application/pdf")]
    thread = run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "a total"}, model=model, attachments=files)))
    assert thread.status == "completed"
    assert "sku,count" in server.seen[0].text or files[0].base64 in server.seen[0].text
    assert files[1].base64 in server.seen[0].text


def test_a_file_that_a_provider_cannot_take_costs_nothing(server, model):
    server.will(Refuse(400))  # some clients send any type
    files = [Attachment.of(b"PK", "application/zip")]
    thread = run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "a total"}, model=model, attachments=files)))
    assert (thread.status, thread.cost_nanos, len(thread.calls())) == ("failed", 0, 1)


def test_typed_output_is_asked_for_with_its_schema(server, model):
    server.will('{"name": "Oslo", "people": 700000}')
    thread = run(flow_of(lambda ctx: ctx.ask(SAY, {"what": "a city"}, output=City, model=model).people))
    assert thread.state["value"] == 700_000
    assert '"people"' in server.seen[0].text


@pytest.mark.parametrize(
    ("output", "said", "value"),
    [
        (list[int], '{"value": [1, 2]}', [1, 2]),
        (list[int], "[1, 2]", [1, 2]),
        (Literal["a", "b"], '{"value": "b"}', "b"),
        (dict[str, int], '```json\n{"value": {"a": 1}}\n```', {"a": 1}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")  # how pydantic-ai says that a schema will not hold
def test_output_need_not_be_an_object(server, model, output, said, value):
    server.will(said)
    assert ask(model, output=output).state["value"] == value


def test_a_self_hosted_server_gets_its_own_key_and_a_limit_that_it_reads(server, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Authorization: Bearer {KEY}\napi-key: {KEY}")
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    assert ask(Model("llama3:8b", base_url=f"{server.url}/v1", max_tokens=9)).status == "completed"
    monkeypatch.setenv("VIDIMA_MODEL_KEY", "for-the-default-server")
    ask()
    elsewhere, default = server.seen
    assert (elsewhere.body["model"], elsewhere.body["max_tokens"]) == ("llama3:8b", 9)
    assert KEY not in str(elsewhere.headers)
    assert default.headers["authorization"] == "Bearer for-the-default-server"


@pytest.mark.each_database
@pytest.mark.parametrize("text", ["nul \0 inside", "half a pair \ud83d"])
def test_whatever_a_server_calls_its_model_can_be_stored(server, text):
    server.will(Say(text, model=text * 100))
    thread = ask()
    assert statuses(thread) == ["completed"]
    assert thread.calls()[0].answered_by.startswith(text[:4])
    assert thread.state["value"] == text.replace("\ud83d", "?")


@pytest.mark.parametrize(
    "settings", [{"temprature": 1}, {"temperature": float("nan")}, {"max_tokens": 0}, {"timeout": 30}, {"price": "0.1"}]
)
def test_a_bad_setting_is_refused_where_it_is_written(settings):
    with pytest.raises(FlowError, match=next(iter(settings))):
        Model("openai:gpt-4o-mini", **settings)


def test_a_worker_does_not_keep_every_output_type():
    for number in range(300):
        model_call._adapter(Literal[number])
    assert model_call._adapter.cache_info().currsize < 300
