import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.harness import run
from tests.servers import free_port, wait_until
from tests.workflow.calls.flows import ask, flow_of
from tests.workflow.calls.server import MODELS, Refuse
from tests.workflow.calls.wire import Say
from vidima import Model
from vidima.examples.patterns import voting
from workflow import tracing
from workflow.tracing.spans import _of_model_call, exporter, step_context

pytestmark = pytest.mark.sqlite

with_database = pytest.mark.django_db(transaction=True)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        assert self.path == "/v1/traces"
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        for resource in request.resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as collector:
        collector.spans, collector.url = [], f"http://127.0.0.1:{collector.server_port}"
        threading.Thread(target=collector.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield collector
        collector.shutdown()


@pytest.fixture
def trace_with(collector):
    with pytest.MonkeyPatch.context() as patch:

        def set_up(**variables):
            for name, value in {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, **variables}.items():
                patch.setenv(name, value)
            tracing.set_up()

        yield set_up
    tracing.set_up()


def spans_once_ended(collector):
    def has_root():
        exporter().flush()
        return any(not span.parent_span_id for span in collector.spans)

    wait_until(has_root, "the thread's span")
    return collector.spans


def attributes(span):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes}


def test_tokens_written_to_a_cache_have_their_conventional_name():
    call = {"model": "anthropic:claude", "name": "ask", "usage": {"cache_write_tokens": 7}}
    assert _of_model_call(call)["gen_ai.usage.cache_write.input_tokens"] == 7


@with_database
def test_each_attempt_and_call_has_a_span_with_no_content(server, collector, trace_with):
    trace_with()
    server.will(Refuse(500, "private error"), Say("private reply", tokens=(12, 3), cached=2))
    thread = ask(Model(MODELS["google"], temperature=0.5))
    spans = spans_once_ended(collector)
    failed_call, failed_attempt, call, attempt, root = spans
    assert [span.name for span in spans[2:]] == ["chat gemini-3.5-flash-lite", "work", f"invoke_workflow {thread.flow}"]
    assert [span.parent_span_id for span in spans[:4]] == [s.span_id for s in (failed_attempt, root, attempt, root)]
    assert (attributes(failed_call)["error.type"], failed_attempt.status.code) == ("failed", 2)
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.temperature": 0.5,
        "gen_ai.response.model": "the-snapshot",
        "gen_ai.usage.input_tokens": 12,
        "gen_ai.usage.output_tokens": 3,
        "gen_ai.usage.cache_read.input_tokens": 2,
    }
    assert expected.items() <= attributes(call).items()
    assert not any(words in str(spans) for words in ("private", "Say hello"))


@with_database
def test_one_trace_runs_through_branches_and_a_wait(server, collector, trace_with):
    trace_with()
    server.will('"spam"', '"fine"')
    thread = run(voting.flow, comment="Buy now")
    thread.decide("approved")
    spans = spans_once_ended(collector)
    assert {span.trace_id for span in spans} == {thread.id.bytes}
    assert [span.name for span in spans[-3:]] == ["tally", "moderator", "invoke_workflow voting"]
    assert len({span.span_id for span in spans}) == len(spans) == 9


@with_database
def test_content_is_sent_when_it_is_asked_for(server, collector, trace_with):
    trace_with(OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="true")
    ask()
    call = attributes(spans_once_ended(collector)[0])
    assert ("Say hello." in call["gen_ai.input.messages"], "Hello." in call["gen_ai.output.messages"]) == (True, True)


@with_database
def test_a_nodes_own_spans_hang_from_its_attempt(collector, trace_with):
    trace_with()
    thread = run(flow_of(lambda ctx: str(trace.get_current_span().get_span_context().span_id)))
    spans_once_ended(collector)
    assert thread.state["value"] == str(step_context(thread.id, 1).span_id)


@with_database
@pytest.mark.parametrize(
    "variables",
    [
        {"OTEL_EXPORTER_OTLP_ENDPOINT": ""},
        {"OTEL_SDK_DISABLED": "true"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_SAMPLER": "always_off"},
    ],
)
def test_the_standard_variables_turn_it_off(server, collector, trace_with, variables):
    trace_with(**variables)
    ask()
    exporter().flush()
    assert collector.spans == []


@with_database
def test_a_dead_collector_changes_nothing(server, trace_with):
    trace_with(OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{free_port()}", OTEL_EXPORTER_OTLP_TIMEOUT="0.1")
    thread = ask()
    exporter().flush()
    assert (thread.status, len(thread.steps()), ask().status) == ("completed", 1, "completed")
    exporter().flush()


def test_a_trace_outlives_a_killed_worker(installation, server, collector):
    installation.use_flows(Path(__file__).parents[1] / "calls" / "killed.py")
    installation.environment |= server.environment
    installation.environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}
    installation.migrate()
    first = installation.spawn("worker", "--workers", 1)
    thread = installation.start("three", {"models": [MODELS["openai"]] * 3})
    wait_until(lambda: len(collector.spans) == 2 and (installation.directory / "standing").exists(), "two calls")
    installation.crash(first)
    installation.spawn("worker", "--workers", 1)
    installation.spawn("sweeper")
    wait_until(lambda: len(collector.spans) == 8, "five calls, two attempts and the thread")
    spans = collector.spans
    assert {span.trace_id.hex() for span in spans} == {thread.replace("-", "")}
    assert {span.parent_span_id for span in spans} - {span.span_id for span in spans} == {b""}
    assert {attributes(span)["vidima.status"] for span in spans if span.name == "ask_three"} == {"crashed", "completed"}
