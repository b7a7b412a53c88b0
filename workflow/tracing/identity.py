"""Ids and sampling follow from the thread's id, so processes agree on them without passing anything along."""

import hashlib
from functools import cache
from uuid import UUID

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import Decision, Sampler
from opentelemetry.trace import SpanContext, TraceFlags


def thread_context(thread_id: UUID) -> SpanContext:
    return _context(thread_id, "thread")


def step_context(thread_id: UUID, number: int) -> SpanContext:
    return _context(thread_id, f"step {number}")


def call_context(thread_id: UUID, number: int) -> SpanContext:
    return _context(thread_id, f"call {number}")


@cache
def sampler() -> Sampler:
    """The one that OTEL_TRACES_SAMPLER names."""
    return TracerProvider(shutdown_on_exit=False).sampler


def _context(thread_id: UUID, name: str) -> SpanContext:
    # A ratio is taken from the id's low half, which in a UUID begins with two fixed bits.
    decision = sampler().should_sample(None, _hashed(thread_id, "sample"), "thread").decision
    flags = TraceFlags(TraceFlags.SAMPLED if decision is Decision.RECORD_AND_SAMPLE else TraceFlags.DEFAULT)
    return SpanContext(thread_id.int, _hashed(thread_id, name), is_remote=False, trace_flags=flags)


def _hashed(thread_id: UUID, name: str) -> int:
    return int.from_bytes(hashlib.sha256(thread_id.bytes + name.encode()).digest()[:8])
