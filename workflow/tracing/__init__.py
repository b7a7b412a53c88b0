"""OpenTelemetry. Spans are made from committed records, so one trace covers a thread across workers and waits.

Nothing of OpenTelemetry is imported unless the standard variables ask for traces.
"""

import os
from contextlib import AbstractContextManager, nullcontext

from workflow.machine.steps import Job

_listening = False


def _is_enabled() -> bool:
    exporters = {name.strip() for name in os.environ.get("OTEL_TRACES_EXPORTER", "").lower().split(",")} - {""}
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    if exporters:
        return "otlp" in exporters
    return bool(os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))


def set_up() -> None:
    """Start or stop tracing, as the environment now says."""
    global _listening
    if _is_enabled() or _listening:
        from workflow.tracing.spans import listen

        _listening = _is_enabled()
        listen(_listening)


def within_attempt(job: Job) -> AbstractContextManager[object]:
    """Makes the attempt the parent of any span that the node's own libraries start."""
    if not _listening or job.step is None:
        return nullcontext()
    from opentelemetry.trace import NonRecordingSpan, use_span

    from workflow.tracing.spans import step_context

    return use_span(NonRecordingSpan(step_context(job.thread_id, job.step)))
