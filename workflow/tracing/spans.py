"""A thread, an attempt and a call as spans. Their attributes are metadata, as an event's are."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from opentelemetry.trace import SpanContext, SpanKind

from workflow.money import usd_text
from workflow.rules.records import ThreadRecord
from workflow.rules.spending import MODEL
from workflow.rules.words import CallStatus, Status, StepStatus
from workflow.tracing.identity import call_context, step_context, thread_context

PROVIDERS = {"openai": "openai", "anthropic": "anthropic", "google": "gcp.gemini"}
SETTINGS = {
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": float,
    "seed": int,
    "presence_penalty": float,
    "frequency_penalty": float,
}
USAGE = {
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}


@dataclass(kw_only=True)
class Span:
    name: str
    context: SpanContext
    parent: SpanContext | None
    kind: SpanKind = SpanKind.INTERNAL
    began: datetime
    ended: datetime
    error: str | None  # of a small, fixed set of words
    attributes: dict[str, Any]  # those that are None are left out


def thread_span(thread: ThreadRecord, now: datetime) -> Span:
    return Span(
        name=f"invoke_workflow {thread.flow}",
        context=thread_context(thread.id),
        parent=None,
        began=thread.created_at,
        ended=now,
        error=thread.cause if thread.status == Status.FAILED else None,
        attributes={
            **_of_thread(thread),
            "gen_ai.operation.name": "invoke_workflow",
            "gen_ai.workflow.name": thread.flow,
            "vidima.status": thread.status,
            "vidima.cost_usd": None if thread.unpriced_calls else usd_text(thread.cost_nanos),
        },
    )


def step_span(thread: ThreadRecord, step: Mapping[str, Any]) -> Span:
    """`step` is the data of a `step.finished` event."""
    went_well = step["status"] in (StepStatus.COMPLETED, StepStatus.WITHDRAWN)
    shown = ("number", "node", "kind", "visit", "item", "attempt")
    return Span(
        name=step["node"],
        context=step_context(thread.id, step["number"]),
        parent=thread_context(thread.id),
        began=datetime.fromisoformat(step["started_at"]),
        ended=datetime.fromisoformat(step["finished_at"]),
        error=None if went_well else step["status"],
        attributes={**_of_record(thread, step), **{f"vidima.step.{name}": step.get(name) for name in shown}},
    )


def call_span(thread: ThreadRecord, call: Mapping[str, Any]) -> Span:
    """`call` is the data of a `call.finished` event."""
    is_model = call["kind"] == MODEL
    attributes = _of_model_call(call) if is_model else _of_tool_call(call)
    return Span(
        name=f"chat {attributes['gen_ai.request.model']}" if is_model else f"execute_tool {call['name']}",
        context=call_context(thread.id, call["number"]),
        parent=step_context(thread.id, call["step"]),
        kind=SpanKind.CLIENT if is_model else SpanKind.INTERNAL,
        began=datetime.fromisoformat(call["started_at"]),
        ended=datetime.fromisoformat(call["finished_at"]),
        error=call["status"] if call["status"] in (CallStatus.FAILED, CallStatus.LOST) else None,
        attributes={
            **_of_record(thread, call),
            **attributes,
            "vidima.call.number": call["number"],
            "vidima.call.version": call.get("version"),
            "vidima.call.estimated": call.get("estimated"),
            "vidima.cost_usd": usd_text(call["cost_nanos"]) if "cost_nanos" in call else None,
        },
    )


def _of_thread(thread: ThreadRecord) -> dict[str, Any]:
    return {"vidima.thread.id": str(thread.id), "vidima.flow": thread.flow, "vidima.flow.version": thread.version}


def _of_record(thread: ThreadRecord, record: Mapping[str, Any]) -> dict[str, Any]:
    return {**_of_thread(thread), "vidima.status": record["status"], "vidima.reason": record.get("reason")}


def _of_tool_call(call: Mapping[str, Any]) -> dict[str, Any]:
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": call["name"], "gen_ai.tool.type": "function"}


def _of_model_call(call: Mapping[str, Any]) -> dict[str, Any]:
    prefix, _, bare = call["model"].partition(":")
    settings, usage = call.get("settings", {}), call.get("usage", {})
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": PROVIDERS.get(prefix, "stand_in" if call.get("stand_in") else "self_hosted"),
        "gen_ai.prompt.name": call["name"],
        "gen_ai.request.model": bare if prefix in PROVIDERS else call["model"],
        **{f"gen_ai.request.{name}": parse(settings[name]) for name, parse in SETTINGS.items() if name in settings},
        "gen_ai.response.model": call.get("answered_by"),
        "gen_ai.response.finish_reasons": [call["finish_reason"]] if "finish_reason" in call else None,
        "gen_ai.usage.input_tokens": call.get("input_tokens"),
        "gen_ai.usage.output_tokens": call.get("output_tokens"),
        **{f"gen_ai.usage.{name}": usage.get(part) for part, name in USAGE.items()},
    }
