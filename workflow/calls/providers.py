"""Sends requests to OpenAI, Anthropic, Google and chat-completions servers through pydantic-ai.

The SDKs' own retries are off, since the engine retries. This module is slow to import.
"""

import asyncio
import json
import os
import re
import threading
from collections import deque
from collections.abc import Coroutine, Iterator, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Protocol, TypeVar, cast
from urllib.parse import urlsplit

import httpx2
from pydantic import TypeAdapter
from pydantic_ai import exceptions
from pydantic_ai.direct import model_request
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ModelResponsePart,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import Model as Client
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_core import to_json

from workflow.calls.endpoints import URL_VARIABLES
from workflow.calls.errors import CallFailed, ModelRefused, ModelUnavailable, is_retryable, key_in, scrub
from workflow.calls.messages import Completion, Conversation, Message, ToolCall
from workflow.calls.prices import Usage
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

CONNECT_SECONDS = 10
MAX_REQUEST_SECONDS = 3600  # each model has a shorter timeout of its own
IDLE_CONNECTIONS = 100

MAX_DETAIL_LENGTH = 2000
BUSY_STATUSES = (429, 503, 529)
GATEWAY_TIMEOUTS = (504, 524)  # the model behind the gateway may still have finished
# HTTP 429 for a request that is larger than a whole minute's quota (OpenAI), or for a quota of zero (Google).
OVER_WHOLE_QUOTA = re.compile(r"Request too large|\blimit: 0(?![.\d])")
DECIMAL_SECONDS = re.compile(r"\d+\.\d+")
# Providers' finish reasons for an incomplete answer, which pydantic-ai does not translate.
INCOMPLETE_REASONS = ("abort", "error", "OTHER", "pause_turn")

WRAPPER = "value"  # providers want an object, so any other answer is asked for as this member of one
RESPONSE_PARTS = TypeAdapter(list[ModelResponsePart])

T = TypeVar("T")

_client_lock = threading.Lock()
_connections_lock = threading.Lock()
_by_process: dict[int, "_Connections"] = {}  # threads and sockets cannot be shared across a fork
# The body of the newest JSON response in this task, for what an SDK's own parsing would round.
_response_body: ContextVar[list[bytes]] = ContextVar("_response_body")


class ModelSpec(Protocol):
    """What a request needs to know of a `Model`."""

    settings: dict[str, Any]
    timeout: timedelta

    @property
    def name(self) -> str: ...
    @property
    def bare_name(self) -> str: ...
    @property
    def provider(self) -> str | None: ...
    @property
    def base_url(self) -> str | None: ...
    @property
    def key_variable(self) -> str | None: ...
    @property
    def requires_key(self) -> bool: ...


def complete(model: ModelSpec, conversation: Conversation) -> Completion:
    """Send one request, with no retry. Raises `CallFailed`."""
    shared = _connections()
    try:
        client = _client_for(model, shared.http)
        history = _history_of(conversation.messages)
        parameters = _parameters_for(conversation, client)
    except Exception as error:
        raise _failure_of(ModelRefused(str(error)), model) from None

    body: list[bytes] = []

    async def request() -> ModelResponse:
        _response_body.set(body)
        async with asyncio.timeout(model.timeout.total_seconds()):
            return await model_request(
                client,
                history,
                model_settings=_settings_for(model),
                model_request_parameters=parameters,
                instrument=False,
            )

    try:
        return _completion_of(shared.wait_for(request()), conversation, b"".join(body))
    except Exception as error:
        raise _failure_of(error, model) from None


# Clients and connections.


class _Address(NamedTuple):
    provider: str
    url: str | None
    key: str


def _client_for(model: ModelSpec, http: httpx2.AsyncClient) -> Client:
    address = _address(model)
    if not (address.key.isascii() and address.key.isprintable()):
        raise ModelRefused(f"the API key in {_key_source(model)} has a character that no key has; paste it again")
    with _client_lock:  # so that concurrent first calls build one client
        return _client(address, model.bare_name, http)


def _settings_for(model: ModelSpec) -> ModelSettings:
    settings = cast(ModelSettings, dict(model.settings))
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
    if model.base_url:
        if urlsplit(model.base_url).scheme not in ("http", "https"):
            raise ModelRefused(f"the server of {model.name} needs a URL such as http://localhost:11434/v1")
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
def _client(address: _Address, name: str, http: httpx2.AsyncClient) -> Client:
    build = {"anthropic": _anthropic, "google": _google}.get(address.provider, _chat_completions)
    return build(address, name, http)


def _chat_completions(address: _Address, name: str, http: httpx2.AsyncClient) -> Client:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    sdk = AsyncOpenAI(base_url=address.url, api_key=address.key, http_client=http, max_retries=0)
    # Ollama ignores `max_completion_tokens`, and a reservation depends on the limit.
    self_hosted = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=False, supports_json_schema_output=True)
    profile = self_hosted if address.provider == SELF_HOSTED else None
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=sdk), profile=profile)


def _anthropic(address: _Address, name: str, http: httpx2.AsyncClient) -> Client:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    sdk = AsyncAnthropic(base_url=address.url, api_key=address.key, http_client=http, max_retries=0)
    return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=sdk))


def _google(address: _Address, name: str, http: httpx2.AsyncClient) -> Client:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    # This SDK retries only when it is given options for it.
    return GoogleModel(name, provider=GoogleProvider(api_key=address.key, base_url=address.url, http_client=http))


async def _keep_body(response: httpx2.Response) -> None:
    if response.is_success and "json" in response.headers.get("content-type", ""):
        _response_body.get([])[:] = [await response.aread()]


class _Connections:
    """The event loop and the connection pool that all model calls of a process share."""

    def __init__(self) -> None:
        # Workers bound the calls in flight, so the pool need not.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=IDLE_CONNECTIONS)
        timeout = httpx2.Timeout(MAX_REQUEST_SECONDS, connect=CONNECT_SECONDS)
        self.http = httpx2.AsyncClient(limits=limits, timeout=timeout, event_hooks={"response": [_keep_body]})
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


def _failure_of(error: Exception, model: ModelSpec) -> CallFailed:
    if isinstance(error, ModelRefused | exceptions.UserError):
        return _failed(Code.NOT_SENT(), ModelRefused(_detail(error)))
    if isinstance(error, exceptions.ModelHTTPError):
        return _by_status(error, model)
    if isinstance(error, exceptions.ModelConnectionError) and error.phase in ("pool", "connect"):
        where = model.base_url or "its provider"
        unreachable = ModelUnavailable(scrub(f"{model.name} could not be reached at {where}"), seconds=0)
        unreachable.is_outage = True
        return _failed(Code.UNREACHABLE(), unreachable)
    what = "was sent, and no readable reply came"
    no_reply = ModelUnavailable(f"the request to {model.name} {what}: {_detail(error)}", seconds=0)
    return _failed(Code.NO_REPLY(), no_reply, CallStatus.LOST)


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


def _parameters_for(conversation: Conversation, client: Client) -> ModelRequestParameters:
    tools = [
        ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
        for tool in conversation.tools
    ]
    if conversation.schema is None:
        return ModelRequestParameters(function_tools=tools)
    # Many servers cannot call a tool while they enforce a schema.
    enforced = client.profile.get("supports_json_schema_output", False) and not tools
    # Anthropic's enforcement would allow only an empty dict.
    enforced = enforced and not (client.system == "anthropic" and _has_dict(conversation.schema))
    return ModelRequestParameters(
        function_tools=tools,
        output_mode="native" if enforced else "prompted",
        output_object=OutputObjectDefinition(_as_object(conversation.schema), name="answer"),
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


def _completion_of(response: ModelResponse, conversation: Conversation, body: bytes) -> Completion:
    """`body` is the JSON that the response was parsed from."""
    details = response.provider_details or {}
    text = _valid_utf8(response.text or str(details.get("refusal") or ""))
    as_sent = _argument_objects(body) if response.tool_calls else iter(())
    calls = tuple(_tool_call(part, next(as_sent, None)) for part in response.tool_calls)
    message = Message(
        role="assistant",
        text=_unwrapped(text) if _is_wrapped(conversation.schema) else text,
        tool_calls=calls,
        signed_reasoning=_signed(response) if calls else "",
    )
    return Completion(message, response.model_name or "", _finish_reason(response, details), _usage(response))


def _finish_reason(response: ModelResponse, details: dict[str, Any]) -> str:
    said = str(details.get("finish_reason") or "")
    if details.get("refusal") or said == "refusal":
        return "refusal"
    return "error" if said in INCOMPLETE_REASONS else response.finish_reason or said


def _usage(response: ModelResponse) -> Usage | None:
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


def _signed(response: ModelResponse) -> str:
    is_signed = any(getattr(part, "signature", None) or part.provider_details for part in response.parts)
    return RESPONSE_PARTS.dump_json(list(response.parts), exclude_none=True).decode() if is_signed else ""


def _unwrapped(text: str) -> str:
    """The value inside the wrapper object, or the text unchanged if it is not one."""
    wrapper = _exact_object(text.strip().removeprefix("```json").strip("`")) or {}
    return to_json(wrapper[WRAPPER]).decode() if WRAPPER in wrapper else text  # a long decimal is written as a string


def _valid_utf8(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
