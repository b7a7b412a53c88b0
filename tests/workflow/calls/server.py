"""A model server on loopback that speaks all three providers' formats, and the fixtures that aim every SDK at it."""

import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.workflow.calls import wire
from tests.workflow.calls.streams import Stream
from tests.workflow.calls.wire import Say
from vidima import Model

KEY = "sk-test-0123456789abcdef"
MODELS = {
    "openai": "openai:gpt-4o-mini",
    "anthropic": "anthropic:claude-haiku-4-5",
    "google": "google:gemini-3.5-flash-lite",
}
HANG_UP = object()


@dataclass
class Refuse:
    status: int
    message: str = "No."
    headers: dict = field(default_factory=dict)
    code: str | None = None
    details: object = None


@dataclass
class Seen:
    path: str
    headers: dict
    text: str

    @property
    def body(self):
        return json.loads(self.text)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = self.server.reply_to(Seen(self.path, headers, self.rfile.read(int(headers["content-length"])).decode()))
        if reply is HANG_UP:
            self.close_connection = True
        elif isinstance(reply, Stream):
            reply.send_to(self)
        elif isinstance(reply, Refuse):
            body = wire.error_for(self.path, reply.status, reply.message, reply.code)
            body["error"] |= {"details": reply.details} if reply.details else {}
            self.send(reply.status, body, reply.headers)
        elif isinstance(reply, Say | str):
            self.send(200, wire.answer_to(self.path, Say(reply) if isinstance(reply, str) else reply))
        else:
            self.send(200, reply)

    def send(self, status, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self._replies, self._lock = [], [Say()], threading.Lock()
        self.environment = {
            **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY"], KEY),
            "OPENAI_BASE_URL": f"{self.url}/v1",
            "ANTHROPIC_BASE_URL": self.url,
            "GOOGLE_GEMINI_BASE_URL": self.url,
            "NO_PROXY": "127.0.0.1,localhost",
        }

    def will(self, *replies):
        """Give these in turn, and the last one ever after. A function is called with the request."""
        self._replies = list(replies)

    def reply_to(self, request):
        with self._lock:
            self.seen.append(request)
            reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        return reply(request) if callable(reply) else reply

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@pytest.fixture
def server(monkeypatch, configure):
    """The default model is on it too."""
    with ModelServer() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        configure(model="small", model_url=f"{server.url}/v1", model_price="1,2")
        yield server
    if providers := sys.modules.get("workflow.calls.providers"):
        providers._accepted_dialects.clear()  # a later server may get the same port


@pytest.fixture(params=[pytest.param(name, marks=[] if name == "openai" else pytest.mark.sqlite) for name in MODELS])
def provider(request, server):
    """Replies are stored in one format, whoever sent them, so one provider is enough on PostgreSQL."""
    return request.param


@pytest.fixture
def model(provider):
    return Model(MODELS[provider], max_tokens=100)
