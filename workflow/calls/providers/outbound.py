"""A conversation in pydantic-ai's terms."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import messages as ai
from pydantic_ai.models import Model as Client
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.tools import ToolDefinition

from workflow.calls.errors import ModelRefused
from workflow.calls.messages import Conversation, Message, ToolCall

WRAPPER = "value"  # providers want an object, so any other answer is asked for as this member of one
RESPONSE_PARTS = TypeAdapter(list[ai.ModelResponsePart])


def parameters_for(conversation: Conversation, client: Client) -> ModelRequestParameters:
    tools = [
        ToolDefinition(name=tool.name, description=tool.description, parameters_json_schema=tool.parameters)
        for tool in conversation.tools
    ]
    if conversation.schema is None:
        return ModelRequestParameters(function_tools=tools)
    # Many servers that hold a reply to a schema then cannot call a tool.
    enforced = client.profile.get("supports_json_schema_output", False) and not tools
    # Anthropic would hold a dict to no members at all.
    enforced = enforced and not (client.system == "anthropic" and _has_dict(conversation.schema))
    return ModelRequestParameters(
        function_tools=tools,
        output_mode="native" if enforced else "prompted",
        output_object=OutputObjectDefinition(_as_object(conversation.schema), name="answer"),
    )


def is_wrapped(schema: dict[str, Any] | None) -> bool:
    return schema is not None and "properties" not in schema


def history_of(messages: Sequence[Message]) -> list[ai.ModelMessage]:
    history: list[ai.ModelMessage] = []
    unanswered: deque[ToolCall] = deque()
    for message in messages:
        if message.role == "assistant":
            history.append(ai.ModelResponse(parts=list(_said(message))))
            unanswered = deque(message.tool_calls)
        elif history and isinstance(history[-1], ai.ModelRequest):
            history[-1].parts = [*history[-1].parts, _told(message, unanswered)]
        else:
            history.append(ai.ModelRequest(parts=[_told(message, unanswered)]))
    return history


def _as_object(schema: dict[str, Any]) -> dict[str, Any]:
    if not is_wrapped(schema):
        return schema
    inner = {name: part for name, part in schema.items() if name != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {WRAPPER: inner}, "required": [WRAPPER], **definitions}


def _has_dict(schema: object) -> bool:
    if isinstance(schema, dict):
        return schema.get("additionalProperties", False) is not False or any(map(_has_dict, schema.values()))
    return isinstance(schema, list) and any(map(_has_dict, schema))


def _said(message: Message) -> Iterator[ai.ModelResponsePart]:
    if message.signed_reasoning:
        calls = iter(message.tool_calls)  # these have every digit, which the SDK's own parts may not
        for part in RESPONSE_PARTS.validate_json(message.signed_reasoning):
            if type(part) is ai.ToolCallPart and (call := next(calls, None)):
                part.args = dict(call.arguments)
            yield part
        return
    if message.text:
        yield ai.TextPart(message.text)
    for call in message.tool_calls:
        yield ai.ToolCallPart(call.tool, dict(call.arguments), call.id)


def _told(message: Message, unanswered: deque[ToolCall]) -> ai.ModelRequestPart:
    if message.role == "system":
        return ai.SystemPromptPart(message.text)
    if message.role == "user":
        files = [ai.BinaryContent(file.data, media_type=file.media_type) for file in message.attachments]
        return ai.UserPromptPart([*files, message.text] if files else message.text)
    if not unanswered:
        raise ModelRefused("a tool's message must follow the assistant's message that called the tool")
    call = unanswered.popleft()
    return ai.ToolReturnPart(call.tool, message.text, call.id)
