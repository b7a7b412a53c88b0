"""Sending spans over OTLP, from a background thread, so that a slow or dead collector holds up nothing."""

import logging
import os
import threading
from datetime import datetime

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Status, StatusCode

from workflow.tracing.spans import Span

LAST_WORDS_SECONDS = 2

logger = logging.getLogger("vidima.tracing")


class Outbox:
    """Apart from the global tracer provider, which belongs to the program that Vidima runs in."""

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
            status=Status(StatusCode.ERROR if span.error else StatusCode.UNSET),
            start_time=_nanoseconds(span.began),
            end_time=_nanoseconds(span.ended),
        )
        self._processor.on_end(finished)

    def flush(self, **_: object) -> None:
        """Send what is waiting, but do not keep a process from ending."""
        sending = threading.Thread(target=self._processor.force_flush, daemon=True)
        sending.start()
        sending.join(LAST_WORDS_SECONDS)


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1_000_000) * 1000
