"""What each provider's API sends back, as its documentation and its SDK's types describe it."""

import json
from dataclasses import dataclass, field


@dataclass
class Say:
    """An answer. `tokens` are totals, which include `cached` and `reasoning`."""

    text: str = "Hello."
    ending: str = "stop"  # or length, filter, refusal
    calls: list = field(default_factory=list)  # of (tool, arguments)
    tokens: tuple | None = (10, 5)
    cached: int = 0
    reasoning: int = 0
    signature: str = ""
    model: str = "the-snapshot"
    finish_reason: str | None = None  # in the provider's own word, in place of `ending`


def openai(say):
    message = {"role": "assistant", "content": say.text, "refusal": None}
    if say.ending == "refusal":
        message |= {"content": None, "refusal": "I cannot help with that."}
    if say.calls:
        message["tool_calls"] = [
            {"id": f"call_{n}", "type": "function", "function": {"name": name, "arguments": _as_text(arguments)}}
            for n, (name, arguments) in enumerate(say.calls)
        ]
    ending = {"length": "length", "filter": "content_filter"}.get(say.ending, "tool_calls" if say.calls else "stop")
    choice = {"index": 0, "message": message, "finish_reason": say.finish_reason or ending}
    body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": say.model, "choices": [choice]}
    if say.tokens:
        body["usage"] = {
            "prompt_tokens": say.tokens[0],
            "completion_tokens": say.tokens[1],
            "total_tokens": 0,
            "prompt_tokens_details": {"cached_tokens": say.cached},
            "completion_tokens_details": {"reasoning_tokens": say.reasoning},
        }
    return body


def responses(say):
    """OpenAI's Responses API."""
    output = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": say.signature}] * bool(
        say.signature
    )
    part = {"type": "output_text", "text": say.text, "annotations": []}
    if say.ending == "refusal":
        part = {"type": "refusal", "refusal": "I cannot help with that."}
    if say.text or say.ending == "refusal":
        output.append({"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [part]})
    output += [
        {
            "type": "function_call",
            "id": f"fc_{n}",
            "call_id": f"call_{n}",
            "name": name,
            "arguments": _as_text(arguments),
        }
        for n, (name, arguments) in enumerate(say.calls)
    ]
    cause = say.finish_reason or {"length": "max_output_tokens", "filter": "content_filter"}.get(say.ending)
    body = {"id": "resp_1", "object": "response", "created_at": 1, "model": say.model, "output": output}
    if say.tokens:
        body["usage"] = {
            "input_tokens": say.tokens[0],
            "output_tokens": say.tokens[1],
            "total_tokens": 0,
            "input_tokens_details": {"cached_tokens": say.cached},
            "output_tokens_details": {"reasoning_tokens": say.reasoning},
        }
    return {**body, "status": "incomplete" if cause else "completed", "incomplete_details": cause and {"reason": cause}}


def anthropic(say):
    """Its input count leaves out what was cached."""
    content = [{"type": "thinking", "thinking": "Hm.", "signature": say.signature}] if say.signature else []
    content += [{"type": "text", "text": say.text}] if say.text else []
    content += [
        {"type": "tool_use", "id": f"toolu_{n}", "name": name, "input": arguments}
        for n, (name, arguments) in enumerate(say.calls)
    ]
    endings = {"length": "max_tokens", "filter": "refusal", "refusal": "refusal"}
    ending = endings.get(say.ending, "tool_use" if say.calls else "end_turn")
    body = {"id": "msg_1", "type": "message", "role": "assistant", "model": say.model, "content": content}
    if say.tokens:
        fresh = say.tokens[0] - say.cached if say.cached else say.tokens[0]
        body["usage"] = {"input_tokens": fresh, "output_tokens": say.tokens[1], "cache_read_input_tokens": say.cached}
    return {**body, "stop_reason": say.finish_reason or ending, "stop_sequence": None}


def google(say):
    """Its output count leaves out the reasoning."""
    parts = [{"text": say.text}] if say.text else []
    signed = {"thoughtSignature": say.signature} if say.signature else {}
    parts += [{"functionCall": {"name": name, "args": arguments}, **signed} for name, arguments in say.calls]
    ending = {"length": "MAX_TOKENS", "filter": "SAFETY"}.get(say.ending, "STOP")
    body = {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": say.finish_reason or ending}]}
    if say.ending == "refusal":
        body = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
    if say.tokens:
        body["usageMetadata"] = {
            "promptTokenCount": say.tokens[0],
            "candidatesTokenCount": say.tokens[1] - say.reasoning if say.reasoning else say.tokens[1],
            "thoughtsTokenCount": say.reasoning,
            "cachedContentTokenCount": say.cached,
        }
    return {**body, "modelVersion": say.model, "responseId": "r1"}


def answer_to(path, say):
    if path.endswith("/responses"):
        return responses(say)
    return (openai if "/chat/completions" in path else anthropic if "/v1/messages" in path else google)(say)


def error_for(path, status, message, code):
    if path.endswith(("/chat/completions", "/responses")):
        return {"error": {"message": message, "type": code or "error", "param": None, "code": code}}
    if "/v1/messages" in path:
        return {"type": "error", "error": {"type": code or "api_error", "message": message}}
    return {"error": {"code": status, "message": message, "status": code or "UNKNOWN"}}


def _as_text(arguments):
    return arguments if isinstance(arguments, str) else json.dumps(arguments)
