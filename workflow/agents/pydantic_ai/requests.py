"""An agent's model request as a recorded call, sent with the agent's own model or with a `Model` in its place."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.messages import (
    BinaryContent,
    ModelMessage,
    ModelRequest,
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
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings
from pydantic_core import from_json, to_json, to_jsonable_python

from workflow.agents.pydantic_ai.run import Entry, Unit
from workflow.calls.errors import ModelUnavailable
from workflow.calls.messages import Completion, Conversation, Message, ToolCall, ToolSchema
from workflow.calls.model_call import UNFINISHED, ModelCall, Prompt
from workflow.calls.models import Model, Settings
from workflow.calls.price_table import list_price
from workflow.calls.prices import Price, Tariff, worst_cost
from workflow.calls.providers import failure_of, usage_of
from workflow.definition.attachments import Attachment
from workflow.definition.stored_json import Json, json_or_none
from workflow.errors import Fatal
from workflow.machine.budgets import CallResult
from workflow.machine.reasons import Explanation

MIN_MAX_TOKENS = 4096  # pydantic-ai's own default, for the provider that needs one
_UNAVAILABLE = "unavailable"
_REASONING = "signed_reasoning"
_VARIES = ("timestamp",)


@dataclass(eq=False)
class ModelUnit(Unit):
    """Its body sends the request with `model`, and returns the response as JSON."""

    model: Client
    messages: Sequence[ModelMessage]
    settings: ModelSettings | None
    parameters: ModelRequestParameters


def placeholder() -> Client:
    """The agent's model where a `Model` replaces it. No request gets as far as this."""

    def refuse(*_: object) -> ModelResponse:
        raise Fatal("the agent's own code made a request to its model, which `model=` has replaced")

    return FunctionModel(refuse, model_name="replaced")


def default_max_tokens(client: Client) -> int:
    return max(MIN_MAX_TOKENS, *(OwnModel(each, None, None).max_tokens for each in _candidates(client)))


def _candidates(client: Client) -> list[Client]:
    while isinstance(client, WrapperModel):
        client = client.wrapped
    return (
        [each for model in client.models for each in _candidates(model)]
        if isinstance(client, FallbackModel)
        else [client]
    )


class _Reply(Message):
    payload: Json  # as the unit returned it


class OwnModel(Model):
    """The model that the agent was built with."""

    def __init__(self, client: Client, unit: ModelUnit | None, price: Price | None) -> None:
        self._given: dict[str, Any] = dict(merge_model_settings(client.settings, unit.settings) or {}) if unit else {}
        limit = (self._given.get("max_tokens") or default_max_tokens(client)) if unit else None
        super().__init__(max_tokens=limit, price=price)
        self._unit, self._clients = unit, _candidates(client)
        # Set afterwards, since no SDK has to be loaded for this name.
        self._name = ",".join(f"{each.system}:{each.model_name}" for each in self._clients)
        self._base_url = self._clients[0].base_url

    @property
    def settings(self) -> dict[str, Any]:
        """Those that are sent. Others, such as headers, may hold secrets."""
        return {name: self._given[name] for name in ("max_tokens", *Settings.__annotations__) if name in self._given}

    @property
    def price(self) -> Tariff | None:
        """Of a `FallbackModel`, that of its most expensive model."""
        if self._price:
            return self._price
        prices = [list_price(each.system, each.model_name) for each in self._clients]
        known = [price for price in prices if price]
        return max(known, key=lambda price: worst_cost(price, 1000, 1000)) if len(known) == len(prices) else None

    def price_of(self, response: ModelResponse) -> Tariff | None:
        if self._price or len(self._clients) == 1:
            return self.price
        return list_price(response.provider_name or "", response.model_name or "")

    def complete(self, conversation: Conversation) -> Completion:
        assert self._unit
        try:
            payload = self._unit.execute()
        except Exception as error:
            cause = error.exceptions[-1] if isinstance(error, exceptions.FallbackExceptionGroup) else error
            raise failure_of(cause, self) from None
        response = _response_in(payload)
        reply = _Reply(**dict(_assistant(response)), payload=payload)
        return Completion(reply, response.model_name or "", response.finish_reason or "", usage_of(response))


class AgentRequest(ModelCall):
    """Its reply is stored as pydantic-ai's response, or as a `Message` if a `Model` gave it."""

    def __init__(self, prompt: Prompt, model: Model, unit: ModelUnit, files: Sequence[Attachment]) -> None:
        parameters = unit.parameters
        if parameters.native_tools and not isinstance(model, OwnModel):
            raise Fatal("a provider's native tools need the agent's own model; leave out `model=`")
        as_text = parameters.output_object if parameters.output_mode in ("native", "prompted") else None
        definitions = [*parameters.declared_function_tools, *([] if as_text else parameters.output_tools)]
        tools = [ToolSchema(each.name, each.description or "", each.parameters_json_schema) for each in definitions]
        messages = [_with_files(message, files) for message in _messages(unit.messages, parameters)]
        super().__init__(prompt, messages, model, str, tools, schema=as_text.json_schema if as_text else None)

    def receive(self, answer: Completion) -> CallResult:
        if isinstance(self.model, OwnModel) and isinstance(answer.message, _Reply):
            self.price = self.model.price_of(_response_in(answer.message.payload))
        return super().receive(answer)

    def stored(self, message: Message) -> bytes:
        return to_json(message.payload if isinstance(message, _Reply) else message)

    def read(self, body: bytes) -> Json:
        return from_json(body)

    def _problem(self, answer: Completion) -> Explanation | None:
        """The agent judges a reply that is empty or has the wrong shape, and asks again as its own settings say."""
        if not isinstance(answer.message, _Reply):
            return super()._problem(replace(answer, message=Message(role="assistant", text="any")))
        return Explanation(UNFINISHED[answer.finish_reason]()) if answer.finish_reason in UNFINISHED else None


# Entries of the journal.


def failed_entry(unit: Unit, error: Exception) -> Entry:
    return Entry(
        unit=unit.name,
        result=_UNAVAILABLE if isinstance(error, ModelUnavailable) else None,
        failure=str(error) or type(error).__name__,
    )


def error_in(entry: Entry, client: Client) -> exceptions.ModelAPIError:
    """What the agent's own fallbacks and retries are given. It is the same in a replay."""
    kind = exceptions.ModelUnavailableError if entry.result == _UNAVAILABLE else exceptions.ModelAPIError
    return kind(client.model_name, entry.failure)


def message_in(entry: Entry) -> Message:
    """The reply, for the transcript."""
    message = Message.model_validate(entry.result) if _is_message(entry.result) else None
    return (message or _assistant(_response_in(entry.result))).model_copy(update={_REASONING: ""})


def used_native_tools(entry: Entry) -> bool:
    return not _is_message(entry.result) and bool(_response_in(entry.result).native_tool_calls)


def payload_in(entry: Entry, unit: ModelUnit) -> Json:
    """The reply as the unit's own body would have returned it."""
    if not _is_message(entry.result):
        return entry.result
    message = Message.model_validate(entry.result)
    calls = message.tool_calls or _as_output_call(message.text, unit.parameters)
    is_converted = bool(calls) and not message.tool_calls
    parts: list[ModelResponsePart] = [TextPart(message.text)] if message.text and not is_converted else []
    for number, call in enumerate(calls):
        parts.append(ToolCallPart(call.tool, dict(call.arguments), call.id or f"call_{len(unit.messages)}_{number}"))
    metadata = {_REASONING: message.signed_reasoning} if message.signed_reasoning else None
    return JSON_CODEC.dump(ModelResponse, ModelResponse(parts, metadata=metadata))


def _is_message(result: Json) -> bool:
    return "role" in result


def _response_in(payload: Json) -> ModelResponse:
    """A streamed request may return its response inside another object."""
    response: ModelResponse = JSON_CODEC.load(ModelResponse, payload.get("response", payload))
    return response


def _as_output_call(text: str, parameters: ModelRequestParameters) -> tuple[ToolCall, ...]:
    """A `Model` is not forced to call the output tool, so it may give the answer as JSON."""
    if parameters.allow_text_output or len(parameters.output_tools) != 1 or (value := json_or_none(text)) is None:
        return ()
    [tool] = parameters.output_tools
    key = tool.outer_typed_dict_key
    arguments = {key: value} if key and not (isinstance(value, dict) and value.keys() == {key}) else value
    return (ToolCall(tool=tool.name, arguments=arguments),) if isinstance(arguments, dict) else ()


# pydantic-ai's messages as Vidima's, without the times and ids that differ in a replay.


def _messages(history: Sequence[ModelMessage], parameters: ModelRequestParameters) -> list[Message]:
    messages: list[Message] = []
    order: list[str] = []
    for each in history:
        if isinstance(each, ModelResponse):
            messages.append(_assistant(each))
            order = [call.tool_call_id for call in each.tool_calls]
        else:
            messages += _request(each, order)
    first = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    system = [*(each.text for each in messages[:first]), *(each.content for each in parameters.instruction_parts or ())]
    return [*([Message(role="system", text="\n\n".join(system))] if system else []), *messages[first:]]


def _assistant(response: ModelResponse) -> Message:
    calls = (
        ToolCall(tool=call.tool_name, arguments=call.args_as_dict(), id=call.tool_call_id)
        for call in response.tool_calls
    )
    # Other parts are sent back too, so they count towards the tokens that the next request reserves.
    others = [_described(part) for part in response.parts if not isinstance(part, TextPart | ToolCallPart)]
    reasoning = (response.metadata or {}).get(_REASONING) or "".join(others)
    return Message(role="assistant", text=response.text or "", tool_calls=tuple(calls), signed_reasoning=reasoning)


def _request(request: ModelRequest, order: list[str]) -> Iterator[Message]:
    """Results come first, in the order of their calls."""
    results = [part for part in request.parts if isinstance(part, ToolReturnPart)]
    results.sort(key=lambda part: order.index(part.tool_call_id) if part.tool_call_id in order else len(order))
    yield from (Message(role="tool", text=part.model_response_str()) for part in results)
    yield from (_user(part.files) for part in results if part.files)
    for part in request.parts:
        if isinstance(part, SystemPromptPart):
            yield Message(role="system", text=part.content)
        elif isinstance(part, UserPromptPart):
            yield _user([part.content] if isinstance(part.content, str) else part.content)
        elif not isinstance(part, ToolReturnPart):
            yield _user([part.model_response() if hasattr(part, "model_response") else part])


def _user(content: Sequence[Any]) -> Message:
    files = {index: file for index, item in enumerate(content) if (file := _attachment(item))}
    texts = (_described(item) for index, item in enumerate(content) if index not in files)
    return Message(role="user", text="\n".join(texts), attachments=tuple(files.values()))


def _with_files(message: Message, files: Sequence[Attachment]) -> Message:
    """The flow's own attachments have their `max_tokens`, which pydantic-ai's messages do not keep."""
    given = {(file.sha256, file.media_type): file for file in files}
    found = tuple(given.get((file.sha256, file.media_type), file) for file in message.attachments)
    return message.model_copy(update={"attachments": found}) if found else message


def _attachment(item: object) -> Attachment | None:
    try:
        return Attachment.of(item.data, item.media_type) if isinstance(item, BinaryContent) else None
    except ValueError:  # it has no valid media type, and is recorded as JSON
        return None


def _described(item: object) -> str:
    if isinstance(item, str):
        return item
    members = to_jsonable_python(item, bytes_mode="base64", exclude_none=True, fallback=str)
    return to_json({name: value for name, value in members.items() if name not in _VARIES}).decode()
