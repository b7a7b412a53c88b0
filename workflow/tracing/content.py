"""A call's request and reply as span attributes, for those who ask for them."""

import os
from collections.abc import Mapping
from typing import Any
from uuid import UUID

from pydantic_core import from_json, to_json

from workflow.engine import content
from workflow.rules.spending import MODEL

OPT_IN = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


def content_of(thread_id: UUID, call: Mapping[str, Any]) -> dict[str, Any]:
    if os.environ.get(OPT_IN, "").strip().lower() not in ("true", "span_only", "span_and_event"):
        return {}
    blobs = content.read_many(thread_id, [call["request_ref"], call.get("reply_ref")])
    request = from_json(blobs[call["request_ref"]])
    reply = blobs.get(call.get("reply_ref", ""), b"").decode()
    if call["kind"] != MODEL:
        return {"gen_ai.tool.call.arguments": to_json(request["arguments"]).decode(), "gen_ai.tool.call.result": reply}
    asked = [_message(message["role"], message["text"]) for message in request["messages"]]
    answered = [{**_message("assistant", reply), "finish_reason": call.get("finish_reason", "error")}]
    return {"gen_ai.input.messages": to_json(asked).decode(), "gen_ai.output.messages": to_json(answered).decode()}


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}
