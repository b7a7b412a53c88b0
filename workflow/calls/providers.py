"""Sends requests to OpenAI, Anthropic, Google and chat-completions servers through pydantic-ai.

A call is billed at most once: the SDKs neither retry nor continue a reply, since the engine does.
This module is slow to import.
"""

import asyncio
import json
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit

import httpx2
from cachetools import LRUCache
from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    PartDeltaEvent,
    PartStartEvent,
    SystemPromptPart,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model as Client
from pydantic_ai.models import ModelRequestParameters, StreamedResponse
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from workflow.calls.endpoints import URL_VARIABLES, Addressed, endpoint_of, is_openai_reasoning_model
from workflow.calls.errors import CallFailed, ModelRefused, ModelUnavailable, is_retryable, key_in, scrub
from workflow.calls.messages import Completion, Conversation, Message, ToolCall
from workflow.calls.prices import Usage
from workflow.calls.replies import ANSWER_NAME, WRAPPER, json_in
from workflow.definition.stored_json import json_or_none
from workflow.machine.budgets import CallResult
from workflow.machine.enums import CallStatus
from workflow.machine.reasons import Code, joined

SELF_HOSTED = "self-hosted"
KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
}
# Given no URL, these SDKs read their variable themselves, and take an empty one for the address.
OPENAI_URL, ANTHROPIC_URL = "https://api.openai.com/v1", "https://api.anthropic.com"

CONNECT_SECONDS = 10
MAX_REQUEST_SECONDS = 3600  # each model has a shorter timeout of its own
IDLE_CONNECTIONS = 100

MAX_DETAIL_LENGTH = 2000
BUSY_STATUSES = (429, 503, 529)
GATEWAY_TIMEOUTS = (504, 524)  # the model behind the gateway may still have finished
# HTTP 429 for a request that is larger than a whole minute's quota (OpenAI), or for a quota of zero (Google).
OVER_WHOLE_QUOTA = re.compile(r"Request too large|\blimit: 0(?![.\d])")
DECIMAL_SECONDS = re.compile(r"\d+\.\d+")
# What some chat-completions servers say for a complete answer, which pydantic-ai does not translate.
OTHER_WORDS_FOR_STOP = ("eos", "eos_token", "end_turn", "stop_sequence", "complete", "stop")
REASONING_FIELDS = ("reasoning_content", "reasoning")
THINK_BLOCK = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)
UNUSED_TAGS = ("\ufdd0<think>", "\ufdd0</think>")  # U+FDD0 is a noncharacter
OPENAI_WITHOUT_SCHEMAS = re.compile(r"(ft:)?(gpt-3|gpt-4(-|$)|gpt-4o-2024-05-13|chatgpt-4o|o1-(mini|preview))")
SCHEMA_REFUSED = re.compile(
    r"response.?format|json.?(schema|mode)|text\.format|structured.?output|grammar", re.IGNORECASE
)

RESPONSE_PARTS = TypeAdapter(list[ModelResponsePart])

T = TypeVar("T")

_client_lock = threading.Lock()
_connections_lock = threading.Lock()
_by_process: dict[int, "_Connections"] = {}  # threads and sockets cannot be shared across a fork
_exchange: ContextVar["_Exchange"] = ContextVar("_exchange")


class ModelSpec(Addressed, Protocol):
    """What a request needs to know of a `Model`."""

    timeout: timedelta

    @property
    def settings(self) -> dict[str, Any]: ...
    @property
    def bare_name(self) -> str: ...


@dataclass
class _Exchange:
    """What the transport saw of one call."""

    is_sent: bool = False
    body: bytes = b""  # of a JSON response, for what an SDK's own parsing would round or cut


def complete(model: ModelSpec, conversation: Conversation) -> Completion:
    """Make one call, with no retry. Raises `CallFailed`."""
    shared, exchange = _connections(), _Exchange()

    async def request(client: Client, dialect: _Dialect) -> ModelResponse:
        _exchange.set(exchange)
        exchange.is_sent = False
        options: dict[str, Any] = {
            "model_settings": _settings_for(model, dialect),
            "model_request_parameters": _parameters_for(conversation, client, dialect),
            "instrument": False,
        }
        async with asyncio.timeout(model.timeout.total_seconds()):
            if conversation.on_text is None:
                return await model_request(client, history, **options)
            async with model_request_stream(client, history, **options) as stream:
                is_chat = client.system == "openai" and not dialect.responses_api
                return await _read_stream(stream, conversation.on_text, _Opening(may_be_thought=is_chat))

    try:
        history = _history_of(conversation.messages)
        response = _in_an_accepted_dialect(request, model, conversation, shared)
        return _completion_of(_with_whole_text(response, exchange.body), conversation, exchange.body)
    except Exception as error:
        raise failure_of(error, model, is_sent=exchange.is_sent) from None


# Streamed replies.


class _Opening:
    """Holds back the start of a chat completion while it may be a `<think>` block, as in `_with_whole_text`."""

    def __init__(self, *, may_be_thought: bool) -> None:
        self.may_be_thought, self.thought_length, self._held = may_be_thought, 0, ""

    def let_through(self, text: str) -> str:
        if not self.may_be_thought:
            return text
        self._held += text
        if (self.thought_length or ">" in text) and (block := THINK_BLOCK.match(self._held)):
            self.thought_length = block.end()
        after_thought = self._held[self.thought_length :]
        if self.thought_length:
            self.may_be_thought = not after_thought
        else:
            self.may_be_thought = "<think>".startswith(after_thought.lstrip()[: len("<think>")])
        return "" if self.may_be_thought else after_thought


async def _read_stream(stream: StreamedResponse, on_text: Callable[[str], None], opening: _Opening) -> ModelResponse:
    has_begun = False
    try:
        async for event in stream:
            match event:
                case PartStartEvent(part=ThinkingPart()) if not has_begun:
                    opening.may_be_thought = False  # this server sends reasoning apart
                case PartStartEvent(part=TextPart(content=text)):
                    on_text(opening.let_through(text))
                case PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
                    on_text(opening.let_through(text))
            has_begun = True
    except exceptions.ModelHTTPError as error:
        if has_begun:  # so it is billed, whatever the error's status says
            raise ConnectionError(f"the stream broke off: {error.body}") from None
        raise
    response = stream.get()
    if not (response.finish_reason or {"finish_reason", "refusal"} & (response.provider_details or {}).keys()):
        raise ConnectionError("the stream ended before the reply did")
    if opening.thought_length:
        return replace(response, parts=[TextPart((response.text or "")[opening.thought_length :])])
    return response


# Dialects: the forms of a request that some servers take and others refuse.


class _Dialect(NamedTuple):
    responses_api: bool
    max_completion_tokens: bool  # in place of `max_tokens`, which is all that Ollama and DeepSeek read
    enforces_schema: bool
    streams: bool = False


_accepted_dialects: LRUCache[tuple["_Address", str, bytes], _Dialect] = LRUCache(maxsize=256)


def _in_an_accepted_dialect(
    request: Callable[[Client, _Dialect], Coroutine[Any, Any, ModelResponse]],
    model: ModelSpec,
    conversation: Conversation,
    shared: "_Connections",
) -> ModelResponse:
    """A request that is refused for its form is not billed, so it is sent again in the form that the server names."""
    address = _address(model)
    key = (address, model.bare_name, to_json(conversation.schema))
    with _client_lock:
        tried = [_accepted_dialects.get(key) or _usual_dialect(address, model.bare_name)]
    while True:
        dialect = tried[-1]
        streaming = dialect._replace(streams=conversation.on_text is not None)
        with _client_lock:  # so that concurrent first calls build one client
            client = _client(address, model.bare_name, streaming, shared.http)
        try:
            response = shared.wait_for(request(client, dialect))
        except exceptions.ModelHTTPError as error:
            if (other := _dialect_asked_for(error, dialect, address, conversation)) in tried:
                raise
            tried.append(other)
        else:
            with _client_lock:
                _accepted_dialects[key] = dialect
            return response


def _usual_dialect(address: "_Address", name: str) -> _Dialect:
    is_openai, reasons = address.provider == "openai", is_openai_reasoning_model(name)
    return _Dialect(is_openai and reasons, is_openai or reasons, not OPENAI_WITHOUT_SCHEMAS.match(name))


def _dialect_asked_for(
    error: exceptions.ModelHTTPError, dialect: _Dialect, address: "_Address", conversation: Conversation
) -> _Dialect:
    said = str(error.body)
    if error.status_code in (404, 405, 501) and dialect.responses_api and address.url:
        return dialect._replace(responses_api=False)
    if error.status_code not in (400, 404, 422):
        return dialect
    if address.provider in ("openai", SELF_HOSTED):
        if "v1/responses" in said:
            return dialect._replace(responses_api=True)
        if "max_completion_tokens" in said and "max_tokens" in said and "unsupported" in said.lower():
            return dialect._replace(max_completion_tokens=True)
    is_refused = isinstance(error, exceptions.ModelSchemaTooComplexError) or SCHEMA_REFUSED.search(said)
    return dialect._replace(enforces_schema=False) if is_refused and conversation.schema else dialect


# Clients and connections.


class _Address(NamedTuple):
    provider: str
    url: str | None
    key: str


def _settings_for(model: ModelSpec, dialect: _Dialect) -> ModelSettings:
    settings = cast(ModelSettings, dict(model.settings))
    if dialect.responses_api:
        # Unlike Chat Completions, that API would keep each request and reply at OpenAI.
        settings = cast(ModelSettings, {**settings, "openai_store": False})
    if model.provider == "anthropic" and not model.base_url and settings.keys() & {"temperature", "top_p", "top_k"}:
        # The SDK's own version of the API has no sampling settings, so they would be dropped.
        settings["extra_headers"] = {"anthropic-version": "2023-06-01"}
    return settings


def _key_source(model: ModelSpec) -> str:
    """The environment variable that the model's key is read from."""
    if model.key_variable:
        return model.key_variable
    if model.base_url or model.provider is None:
        return "the variable named by `key_variable=`"
    variables = KEY_VARIABLES[model.provider]
    return next(filter(key_in, variables), variables[0])


def _address(model: ModelSpec) -> _Address:
    address = _unchecked_address(model)
    if address.url and urlsplit(address.url).scheme not in ("http", "https"):
        raise ModelRefused(f"the server of {model.name} needs a URL such as http://localhost:11434/v1")
    if not (address.key.isascii() and address.key.isprintable()):
        raise ModelRefused(f"the API key in {_key_source(model)} has a character that no key has; paste it again")
    return address


def _unchecked_address(model: ModelSpec) -> _Address:
    if model.base_url:
        # A provider's own key is never sent to another server.
        key = key_in(model.key_variable) if model.key_variable else ""
        return _Address(SELF_HOSTED, model.base_url, _key(model) if model.requires_key else key or "unused")
    if model.provider is None:
        prefixes = ", ".join(f"{provider}:" for provider in KEY_VARIABLES)
        raise ModelRefused(
            f"{model.name} names no provider; begin it with one of {prefixes}, "
            "or give its server as `base_url=` or VIDIMA_MODEL_URL"
        )
    return _Address(model.provider, os.environ.get(URL_VARIABLES[model.provider]) or None, _key(model))


def _key(model: ModelSpec) -> str:
    if key := key_in(_key_source(model)):
        return key
    raise ModelRefused(f"{model.name} needs an API key; set {_key_source(model)} where the workers run")


@lru_cache(maxsize=64)
def _client(address: _Address, name: str, dialect: _Dialect, http: httpx2.AsyncClient) -> Client:
    if address.provider == "anthropic":
        return _anthropic(address, name, http)
    return (_google if address.provider == "google" else _openai)(address, name, dialect, http)


def _openai(address: _Address, name: str, dialect: _Dialect, http: httpx2.AsyncClient) -> Client:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    sdk = AsyncOpenAI(base_url=address.url or OPENAI_URL, api_key=address.key, http_client=http, max_retries=0)
    if address.provider == SELF_HOSTED:
        # The SDK reads these from the environment, where they are meant for OpenAI and may hold a key.
        sdk.organization, sdk.project, sdk._custom_headers = None, None, {}
    provider = OpenAIProvider(openai_client=sdk)
    profile = OpenAIModelProfile(
        supports_json_object_output=False,  # a server that is held to JSON cannot call a tool, and some refuse the mode
        openai_chat_supports_max_completion_tokens=dialect.max_completion_tokens,
        openai_chat_function_tools_require_reasoning_off=False,  # a gateway may allow it, so the server decides
        openai_chat_completion_tokens_omit_reasoning=True,  # what only `total_tokens` counts is billed as output
        openai_chat_streaming_repeats_usage_totals=True,  # a server that counts in each chunk gives totals so far
    )
    if dialect.streams:
        # By default a stream that is cut short counts as complete, and any `<think>` in it starts reasoning.
        profile["openai_chat_streaming_requires_finish_reason"] = True
        profile["thinking_tags"] = UNUSED_TAGS
    if address.provider == SELF_HOSTED:
        # Some servers accept a schema and ignore it, and some chat templates take only one system message.
        profile["native_output_requires_schema_in_instructions"] = True
        profile["openai_chat_supports_multiple_system_messages"] = False
    return (OpenAIResponsesModel if dialect.responses_api else OpenAIChatModel)(
        name, provider=provider, profile=profile
    )


def _anthropic(address: _Address, name: str, http: httpx2.AsyncClient) -> Client:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    sdk = AsyncAnthropic(base_url=address.url or ANTHROPIC_URL, api_key=address.key, http_client=http, max_retries=0)
    return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=sdk))


def _google(address: _Address, name: str, dialect: _Dialect, http: httpx2.AsyncClient) -> Client:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    class OneRequest(GoogleModel):
        async def _build_content_and_config(self, *args: Any, **kwargs: Any) -> Any:
            # The SDK would continue a long reply in further requests, which nothing has reserved or recorded.
            contents, config = await super()._build_content_and_config(*args, **kwargs)
            if not dialect.enforces_schema:
                config["response_mime_type"] = None
            return contents, {**config, "automatic_continuation": False}

    # This SDK retries only when it is given options for it.
    provider = GoogleProvider(api_key=address.key, base_url=address.url, http_client=http)
    return OneRequest(name, provider=provider)


async def _watch_request(request: httpx2.Request) -> None:
    exchange = _exchange.get(_Exchange())

    async def trace(event: str, details: dict[str, Any]) -> None:
        # CONNECT asks a proxy for a tunnel.
        if event.endswith("send_request_body.started") and details["request"].method != b"CONNECT":
            exchange.is_sent = True

    request.extensions["trace"] = trace


async def _keep_body(response: httpx2.Response) -> None:
    if response.is_success and "json" in response.headers.get("content-type", ""):
        _exchange.get(_Exchange()).body = await response.aread()


class _Connections:
    """The event loop and the connection pool that all model calls of a process share."""

    def __init__(self) -> None:
        # Workers bound the calls in flight, so the pool need not.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=IDLE_CONNECTIONS)
        timeout = httpx2.Timeout(MAX_REQUEST_SECONDS, connect=CONNECT_SECONDS)
        self.http = httpx2.AsyncClient(
            limits=limits, timeout=timeout, event_hooks={"request": [_watch_request], "response": [_keep_body]}
        )
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vidima-models", daemon=True).start()

    def wait_for(self, request: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(request, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # closes the request if the node timed out


def _connections() -> _Connections:
    with _connections_lock:
        if os.getpid() not in _by_process:
            _by_process[os.getpid()] = _Connections()
        return _by_process[os.getpid()]


# Failures: whether to retry, and whether the request may have been billed.


def failure_of(error: Exception, model: ModelSpec, *, is_sent: bool = True) -> CallFailed:
    """`is_sent` is false if the transport never saw the request leave."""
    if isinstance(error, exceptions.ModelHTTPError):
        return _by_status(error, model)
    is_sent = is_sent and not _says_it_was_not_sent(error)
    if not is_sent and not isinstance(error, exceptions.ModelConnectionError | httpx2.TransportError | TimeoutError):
        return _failed(Code.NOT_SENT(), ModelRefused(_detail(error)))
    if not is_sent:
        unreachable = ModelUnavailable(f"{endpoint_of(model)} could not be reached", seconds=0)
        unreachable.is_outage = True
        return _failed(Code.UNREACHABLE(), unreachable)
    what = "was sent, and no readable reply came"
    no_reply = ModelUnavailable(f"the request to {model.name} {what}: {_detail(error)}", seconds=0)
    return _failed(Code.NO_REPLY(), no_reply, CallStatus.LOST)


def _says_it_was_not_sent(error: Exception) -> bool:
    if isinstance(error, exceptions.ModelConnectionError):
        return error.phase in ("pool", "connect")
    if isinstance(error, exceptions.ModelRequestRejectedError):
        return error.body is None  # pydantic-ai refused it in the provider's place
    return isinstance(error, ModelRefused | exceptions.UserError)


def _by_status(error: exceptions.ModelHTTPError, model: ModelSpec) -> CallFailed:
    status = error.status_code
    reason, answered = Code.HTTP_STATUS(status), f"{model.name} answered HTTP {status}"
    if status < 400:
        return _failed(reason, ModelRefused(f"{answered}; check the server's URL"))
    if is_retryable(status):
        if not (isinstance(error, exceptions.ModelQuotaExceededError) or _is_over_whole_quota(error)):
            unavailable = ModelUnavailable(f"{answered}: {_detail(error.body)}", seconds=_retry_after(error))
            unavailable.is_outage = _is_outage(error)
            return _failed(reason, unavailable, CallStatus.LOST if status in GATEWAY_TIMEOUTS else CallStatus.FAILED)
        reason = joined(reason, Code.OVER_QUOTA())
    return _failed(reason, ModelRefused(f"{answered}; {_advice(error, model)}. It said: {_detail(error.body)}"))


def _is_outage(error: exceptions.ModelHTTPError) -> bool:
    is_busy = error.status_code in BUSY_STATUSES or isinstance(error, exceptions.ModelUnavailableError)
    return is_busy and error.status_code not in GATEWAY_TIMEOUTS and error.provider_retry_hint is not False


def _is_over_whole_quota(error: exceptions.ModelHTTPError) -> bool:
    return error.status_code == 429 and OVER_WHOLE_QUOTA.search(str(error.body)) is not None


def _retry_after(error: exceptions.ModelHTTPError) -> float:
    """pydantic-ai reads `retry-after-ms`, Google's `RetryInfo`, and `Retry-After` as a date or a whole number."""
    decimal = DECIMAL_SECONDS.fullmatch((error.headers or {}).get("retry-after", ""))
    return error.retry_after or (float(decimal[0]) if decimal else 0)


def _advice(error: exceptions.ModelHTTPError, model: ModelSpec) -> str:
    if _is_over_whole_quota(error):
        return "the request is over the account's whole rate limit, so shorten it or raise that limit"
    if isinstance(error, exceptions.ModelQuotaExceededError) or error.status_code == 402:
        return "the account is out of credit or quota, so check its billing"
    if isinstance(error, exceptions.ModelAuthenticationError) or error.status_code in (401, 403):
        return f"check the API key in {_key_source(model)}, and that it may use this model"
    if isinstance(error, exceptions.ModelContextWindowExceededError) or error.status_code == 413:
        return "shorten the prompt, or lower `max_tokens`"
    if error.status_code == 404:
        return "check the model's name" + (", and the server's URL, which often ends in /v1" if model.base_url else "")
    return "check the model's settings, the output type and any attachments"


def _failed(reason: str, error: Exception, status: CallStatus = CallStatus.FAILED) -> CallFailed:
    return CallFailed(CallResult(status=status, reason=reason, error=str(error)), error)


def _detail(said: object) -> str:
    return scrub(str(said) or type(said).__name__)[:MAX_DETAIL_LENGTH]


# A conversation as a pydantic-ai request.


def _parameters_for(conversation: Conversation, client: Client, dialect: _Dialect) -> ModelRequestParameters:
    tools = [
        ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
        for tool in conversation.tools
    ]
    if conversation.schema is None:
        return ModelRequestParameters(function_tools=tools)
    # Many servers cannot call a tool while they enforce a schema.
    enforced = dialect.enforces_schema and client.profile.get("supports_json_schema_output", False) and not tools
    # Anthropic's enforcement would allow only an empty dict.
    enforced = enforced and not (client.system == "anthropic" and _has_dict(conversation.schema))
    return ModelRequestParameters(
        function_tools=tools,
        output_mode="native" if enforced else "prompted",
        output_object=OutputObjectDefinition(_as_object(conversation.schema), name=ANSWER_NAME),
    )


def _is_wrapped(schema: dict[str, Any] | None) -> bool:
    return schema is not None and "properties" not in schema


def _history_of(messages: Sequence[Message]) -> list[ModelMessage]:
    history: list[ModelMessage] = []
    unanswered: deque[ToolCall] = deque()
    for message in messages:
        if message.role == "assistant":
            history.append(ModelResponse(parts=list(_response_parts(message))))
            unanswered = deque(message.tool_calls)
        elif history and isinstance(history[-1], ModelRequest):
            history[-1].parts = [*history[-1].parts, _request_part(message, unanswered)]
        else:
            history.append(ModelRequest(parts=[_request_part(message, unanswered)]))
    return history


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    if not _is_wrapped(schema):
        return schema
    inner = {name: part for name, part in schema.items() if name != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER], **definitions}


def _has_dict(schema: object) -> bool:
    if isinstance(schema, dict):
        return schema.get("additionalProperties", False) is not False or any(map(_has_dict, schema.values()))
    return isinstance(schema, list) and any(map(_has_dict, schema))


def _response_parts(message: Message) -> Iterator[ModelResponsePart]:
    if message.signed_reasoning:
        calls = iter(message.tool_calls)  # these have every digit, which the SDK's own parts may not
        for part in RESPONSE_PARTS.validate_json(message.signed_reasoning):
            if type(part) is ToolCallPart and (call := next(calls, None)):
                part.args = dict(call.arguments)
            yield part
        return
    if message.text:
        yield TextPart(message.text)
    for call in message.tool_calls:
        yield ToolCallPart(call.tool, dict(call.arguments), call.id)


def _request_part(message: Message, unanswered: deque[ToolCall]) -> ModelRequestPart:
    if message.role == "system":
        return SystemPromptPart(message.text)
    if message.role == "user":
        files = [BinaryContent(file.data, media_type=file.media_type) for file in message.attachments]
        return UserPromptPart([*files, message.text] if files else message.text)
    if not unanswered:
        raise ModelRefused("a tool's message must follow the assistant's message that called the tool")
    call = unanswered.popleft()
    return ToolReturnPart(call.tool, message.text, call.id)


# A pydantic-ai response as a completion.


def _with_whole_text(response: ModelResponse, body: bytes) -> ModelResponse:
    """pydantic-ai takes any `<think>` in a chat completion for reasoning. Only a block that opens the reply is."""
    choices = json.loads(body).get("choices") if b"think" in body else None
    if not choices or not isinstance(text := choices[0]["message"].get("content"), str) or "<think>" not in text:
        return response
    reasoning: list[ModelResponsePart] = [part for part in response.parts if _is_reasoning_field(part)]
    if not reasoning and (block := THINK_BLOCK.match(text)):
        text = text[block.end() :]
    return replace(response, parts=[*reasoning, TextPart(text), *response.tool_calls])


def _is_reasoning_field(part: ModelResponsePart) -> bool:
    return isinstance(part, ThinkingPart) and part.id in REASONING_FIELDS


def _completion_of(response: ModelResponse, conversation: Conversation, body: bytes) -> Completion:
    """`body` is the JSON that the response was parsed from."""
    details = response.provider_details or {}
    text = _valid_utf8(_answer_in(response) or str(details.get("refusal") or ""))
    as_sent = _argument_objects(body) if response.tool_calls else iter(())
    calls = tuple(_tool_call(part, next(as_sent, None)) for part in response.tool_calls)
    message = Message(
        role="assistant",
        text=_unwrapped(text) if _is_wrapped(conversation.schema) else text,
        tool_calls=calls,
        signed_reasoning=_reasoning_to_send_back(response) if conversation.tools else "",
    )
    return Completion(message, response.model_name or "", _finish_reason(response, details), usage_of(response))


def _answer_in(response: ModelResponse) -> str | None:
    """In the Responses API, a model may comment on its work in other messages before it answers."""
    final = [part for part in response.parts if (part.provider_details or {}).get("phase") == "final_answer"]
    return replace(response, parts=final).text or response.text


def _finish_reason(response: ModelResponse, details: dict[str, Any]) -> str:
    said = str(details.get("finish_reason") or "")
    if details.get("refusal") or said == "refusal":
        return "refusal"
    if response.state != "complete":
        return response.finish_reason if response.finish_reason in ("length", "content_filter") else said or "error"
    return response.finish_reason or ("stop" if said.lower() in OTHER_WORDS_FOR_STOP else said)


def usage_of(response: ModelResponse) -> Usage | None:
    counted = response.usage
    usage = Usage(
        counted.input_tokens,
        counted.output_tokens,
        cached_tokens=counted.cache_read_tokens,
        cache_write_tokens=counted.cache_write_tokens,
        reasoning_tokens=counted.output_reasoning_tokens,
    )
    output_uncounted = bool(response.text or response.tool_calls) and not usage.output_tokens
    return usage if usage.is_valid and not output_uncounted else None


def _argument_objects(body: bytes) -> Iterator[Any]:
    """Anthropic and Google send each call's arguments as an object, whose numbers their SDKs turn into floats."""
    reply = _exact_object(body) or {}
    yield from (block.get("input") for block in reply.get("content") or () if block.get("type") == "tool_use")
    for candidate in (reply.get("candidates") or ())[:1]:
        parts = candidate["content"]["parts"]
        yield from (part["functionCall"].get("args") for part in parts if part.get("functionCall"))


def _exact_object(text: str | bytes) -> dict[str, Any] | None:
    value = json_or_none(text)
    return value if isinstance(value, dict) else None


def _tool_call(part: ToolCallPart, as_sent: object) -> ToolCall:
    arguments = _exact_object(_valid_utf8(part.args)) if isinstance(part.args, str) else as_sent
    if not isinstance(arguments, dict):
        # Arguments that are not a JSON object come as one marked member, which no tool accepts.
        arguments = json.loads(_valid_utf8(json.dumps(part.args_as_dict(), ensure_ascii=False)), parse_constant=str)
    return ToolCall(tool=_valid_utf8(part.tool_name), arguments=arguments, id=_valid_utf8(part.tool_call_id))


def _reasoning_to_send_back(response: ModelResponse) -> str:
    """Providers check the signatures beside a tool call. DeepSeek and others want every turn's reasoning text."""
    is_signed = any(getattr(part, "signature", None) or part.provider_details for part in response.parts)
    if not ((is_signed and response.tool_calls) or any(map(_is_reasoning_field, response.parts))):
        return ""
    parts = [
        replace(part, content=_valid_utf8(part.content)) if isinstance(part, TextPart | ThinkingPart) else part
        for part in response.parts
    ]
    return RESPONSE_PARTS.dump_json(parts, exclude_none=True).decode()


def _unwrapped(text: str) -> str:
    """The value inside the wrapper object, or the text unchanged if it is not one."""
    wrapper = _exact_object(json_in(text)) or {}
    return to_json(wrapper[WRAPPER]).decode() if WRAPPER in wrapper else text  # a long decimal is written as a string


def _valid_utf8(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
