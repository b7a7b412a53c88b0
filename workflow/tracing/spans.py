"""Builds a span for each finished thread, attempt and call, and exports it over OTLP from a background thread.

Span ids and sampling are derived from the thread's id, so all processes agree on them. Attributes hold only metadata,
unless the standard variable opts in to content.
"""

from __future__ import annotations

import atexit
import hashlib
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any
from uuid import UUID

from celery.signals import worker_process_shutdown
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import Decision, Sampler
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, StatusCode, TraceFlags
from pydantic_core import from_json, to_json

from workflow.machine.budgets import MODEL
from workflow.machine.chain import EventRecord
from workflow.machine.enums import ENDED, CallStatus, Kind, Status, StepStatus
from workflow.machine.state import ThreadRecord
from workflow.machine.wording import sentence
from workflow.money import usd_text
from workflow.signals import event_committed
from workflow.signing.canonical import timestamp
from workflow.store.blobs import read_many

OPT_IN = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

KINDS = (Kind.STEP_FINISHED, Kind.CALL_FINISHED, Kind.THREAD_STATUS)
FLUSH_SECONDS = 2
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

logger = logging.getLogger("vidima.tracing")


def listen(on: bool) -> None:
    exporter.cache_clear()
    _sampler.cache_clear()
    for kind in KINDS:
        if on:
            event_committed.connect(_export, sender=kind)
        else:
            event_committed.disconnect(_export, sender=kind)


def _export(event: EventRecord, thread: ThreadRecord, **_: object) -> None:
    try:
        if span := _span_for(event, thread):
            exporter().put(span)
    except Exception as error:
        logger.warning("A span was dropped (%s).", type(error).__name__)


def _span_for(event: EventRecord, thread: ThreadRecord) -> Span | None:
    if event.kind == Kind.THREAD_STATUS:
        return _thread_span(thread, event.at) if thread.status in ENDED else None
    if event.data.get("finished_at") != timestamp(event.at):
        return None  # the record is being corrected, and its span was already sent
    if event.kind == Kind.STEP_FINISHED:
        return _step_span(thread, event.data)
    span = _call_span(thread, event.data)
    span.attributes |= _content_of(thread.id, event.data)
    return span


@dataclass(kw_only=True)
class Span:
    name: str
    context: SpanContext
    parent: SpanContext | None
    kind: SpanKind = SpanKind.INTERNAL
    began: datetime
    ended: datetime
    error: str | None  # a status or a cause, never a message
    attributes: dict[str, Any]  # those that are None are left out


def _thread_span(thread: ThreadRecord, now: datetime) -> Span:
    return Span(
        name=f"invoke_workflow {thread.flow}",
        context=_thread_context(thread.id),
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


def _step_span(thread: ThreadRecord, step: Mapping[str, Any]) -> Span:
    """`step` is the data of a `step.finished` event."""
    succeeded = step["status"] in (StepStatus.COMPLETED, StepStatus.WITHDRAWN, StepStatus.DEFERRED)
    shown = ("number", "node", "kind", "visit", "item", "attempt")
    return Span(
        name=step["node"],
        context=step_context(thread.id, step["number"]),
        parent=_thread_context(thread.id),
        began=datetime.fromisoformat(step["started_at"]),
        ended=datetime.fromisoformat(step["finished_at"]),
        error=None if succeeded else step["status"],
        attributes={**_of_record(thread, step), **{f"vidima.step.{name}": step.get(name) for name in shown}},
    )


def _call_span(thread: ThreadRecord, call: Mapping[str, Any]) -> Span:
    """`call` is the data of a `call.finished` event."""
    is_model = call["kind"] == MODEL
    attributes = _of_model_call(call) if is_model else _of_tool_call(call)
    return Span(
        name=f"chat {attributes['gen_ai.request.model']}" if is_model else f"execute_tool {call['name']}",
        context=_call_context(thread.id, call["number"]),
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
    reason = sentence(record.get("reason", "")) or None
    return {**_of_thread(thread), "vidima.status": record["status"], "vidima.reason": reason}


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


def _thread_context(thread_id: UUID) -> SpanContext:
    return _context(thread_id, "thread")


def step_context(thread_id: UUID, number: int) -> SpanContext:
    return _context(thread_id, f"step {number}")


def _call_context(thread_id: UUID, number: int) -> SpanContext:
    return _context(thread_id, f"call {number}")


@cache
def _sampler() -> Sampler:
    """The one that OTEL_TRACES_SAMPLER names."""
    return TracerProvider(shutdown_on_exit=False).sampler


def _context(thread_id: UUID, name: str) -> SpanContext:
    # A ratio is taken from the id's low half, which in a UUID begins with two fixed bits.
    decision = _sampler().should_sample(None, _hashed(thread_id, "sample"), "thread").decision
    flags = TraceFlags(TraceFlags.SAMPLED if decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT)
    return SpanContext(thread_id.int, _hashed(thread_id, name), is_remote=False, trace_flags=flags)


def _hashed(thread_id: UUID, name: str) -> int:
    return int.from_bytes(hashlib.sha256(thread_id.bytes + name.encode()).digest()[:8])


def _content_of(thread_id: UUID, call: Mapping[str, Any]) -> dict[str, Any]:
    if os.environ.get(OPT_IN, "").strip().lower() not in ("true", "span_only", "span_and_event"):
        return {}
    blobs = read_many(thread_id, [call["request_ref"], call.get("reply_ref")])
    request = from_json(blobs[call["request_ref"]])
    reply = blobs.get(call.get("reply_ref", ""), b"").decode()
    if call["kind"] != MODEL:
        return {"gen_ai.tool.call.arguments": to_json(request["arguments"]).decode(), "gen_ai.tool.call.result": reply}
    asked = [_message(message["role"], message["text"]) for message in request["messages"]]
    answered = [{**_message("assistant", reply), "finish_reason": call.get("finish_reason", "error")}]
    return {"gen_ai.input.messages": to_json(asked).decode(), "gen_ai.output.messages": to_json(answered).decode()}


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


@cache
def exporter() -> _Exporter:
    created = _Exporter()
    atexit.register(created.flush)
    worker_process_shutdown.connect(created.flush, weak=False)  # a pool's child ends without running `atexit`
    return created


class _Exporter:
    """Exports spans in batches. It does not use the global tracer provider, which belongs to the host program."""

    def __init__(self) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol not in (None, "", "http/protobuf"):
            logger.warning("Traces are sent as http/protobuf, not %s. Give the collector's HTTP endpoint.", protocol)
        self._resource = Resource.create()
        if str(self._resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({SERVICE_NAME: "vidima"}))
        self._processor = BatchSpanProcessor(OTLPSpanExporter())  # it restarts its own thread after a fork

    def put(self, span: Span) -> None:
        attributes = {**span.attributes, "error.type": span.error}
        finished = ReadableSpan(
            span.name,
            context=span.context,
            parent=span.parent,
            kind=span.kind,
            resource=self._resource,
            instrumentation_scope=InstrumentationScope("vidima"),
            attributes={name: value for name, value in attributes.items() if value is not None},
            status=trace.Status(StatusCode.ERROR if span.error else StatusCode.UNSET),
            start_time=_nanoseconds(span.began),
            end_time=_nanoseconds(span.ended),
        )
        self._processor.on_end(finished)

    def flush(self, **_: object) -> None:
        """Send the queued spans, waiting at most `FLUSH_SECONDS`."""
        sending = threading.Thread(target=self._processor.force_flush, daemon=True)
        sending.start()
        sending.join(FLUSH_SECONDS)


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1_000_000) * 1000
