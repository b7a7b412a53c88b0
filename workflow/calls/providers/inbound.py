"""pydantic-ai's response in the engine's terms."""

import json
from collections.abc import Iterator
from typing import Any

from pydantic_ai import messages as ai
from pydantic_core import to_json

from workflow.calls.messages import Completion, Conversation, Message, ToolCall
from workflow.calls.providers.outbound import RESPONSE_PARTS, WRAPPER, is_wrapped
from workflow.calls.usage import Usage
from workflow.definition.stored_json import read_json

# Providers' words for an answer that they did not finish, which pydantic-ai leaves untranslated.
BROKEN_OFF = ("abort", "error", "OTHER", "pause_turn")


def completion_of(response: ai.ModelResponse, conversation: Conversation, body: bytes) -> Completion:
    """`body` is the JSON that the response was parsed from."""
    details = response.provider_details or {}
    text = _whole(response.text or str(details.get("refusal") or ""))
    as_sent = _argument_objects(body) if response.tool_calls else iter(())
    calls = tuple(_tool_call(part, next(as_sent, None)) for part in response.tool_calls)
    message = Message(
        role="assistant",
        text=_unwrapped(text) if is_wrapped(conversation.schema) else text,
        tool_calls=calls,
        signed_reasoning=_signed(response) if calls else "",
    )
    return Completion(message, response.model_name or "", _finish_reason(response, details), _usage(response))


def _finish_reason(response: ai.ModelResponse, details: dict[str, Any]) -> str:
    said = str(details.get("finish_reason") or "")
    if details.get("refusal") or said == "refusal":
        return "refusal"
    return "error" if said in BROKEN_OFF else response.finish_reason or said


def _usage(response: ai.ModelResponse) -> Usage | None:
    counted = response.usage
    usage = Usage(
        counted.input_tokens,
        counted.output_tokens,
        cached_tokens=counted.cache_read_tokens,
        cache_write_tokens=counted.cache_write_tokens,
        reasoning_tokens=counted.output_reasoning_tokens,
    )
    wrote_for_nothing = bool(response.text or response.tool_calls) and not usage.output_tokens
    return usage if usage.is_credible and not wrote_for_nothing else None


def _argument_objects(body: bytes) -> Iterator[Any]:
    """Anthropic and Google send each call's arguments as an object, whose numbers their SDKs turn into floats."""
    reply = _exact_object(body) or {}
    yield from (block.get("input") for block in reply.get("content") or () if block.get("type") == "tool_use")
    for candidate in (reply.get("candidates") or ())[:1]:
        parts = candidate["content"]["parts"]
        yield from (part["functionCall"].get("args") for part in parts if part.get("functionCall"))


def _exact_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = read_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _tool_call(part: ai.ToolCallPart, as_sent: object) -> ToolCall:
    arguments = _exact_object(_whole(part.args)) if isinstance(part.args, str) else as_sent
    if not isinstance(arguments, dict):
        # Arguments that are not a JSON object come as one marked member, which no tool accepts.
        arguments = json.loads(_whole(json.dumps(part.args_as_dict(), ensure_ascii=False)), parse_constant=str)
    return ToolCall(tool=_whole(part.tool_name), arguments=arguments, id=_whole(part.tool_call_id))


def _signed(response: ai.ModelResponse) -> str:
    is_signed = any(getattr(part, "signature", None) or part.provider_details for part in response.parts)
    return RESPONSE_PARTS.dump_json(list(response.parts), exclude_none=True).decode() if is_signed else ""


def _unwrapped(text: str) -> str:
    """The text itself where it is not the wrapper, to be judged as it is."""
    wrapper = _exact_object(text.strip().removeprefix("```json").strip("`")) or {}
    return to_json(wrapper[WRAPPER]).decode() if WRAPPER in wrapper else text  # a long decimal is written as a string


def _whole(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text.encode(errors="replace").decode()
