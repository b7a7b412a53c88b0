"""The ASGI application that runs Django's views on a fixed number of threads.

Django's own ASGI handler gives each request a thread, and so a database connection, until its response ends. It also
reads a synchronous download into memory. Here a download is sent piece by piece from its view's thread, and a response
that is asynchronous gives the thread back and is sent from the event loop.
"""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from http import HTTPStatus
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast
from urllib.parse import unquote_to_bytes
from wsgiref.types import WSGIApplication
from wsgiref.util import FileWrapper

from django.http import HttpResponse, StreamingHttpResponse

from workflow.config import config
from workflow.web.event_stream import EventStream
from workflow.web.forms.files import max_upload_bytes, upload_too_large

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

MAX_BODY_BYTES = 1 << 30  # the views have lower limits, and say which
BODY_IN_MEMORY_BYTES = 512 * 1024
FILE_BLOCK_BYTES = 64 * 1024
STALLED_SECONDS = 120  # for a client that neither sends its request nor reads its response


class Gateway:
    def __init__(self, site: WSGIApplication, *, threads: int) -> None:
        self._site, self._threads = site, ThreadPoolExecutor(threads, "vidima-web")
        self._is_stopping = asyncio.Event()

    def end_streams(self) -> None:
        """They would keep the server from stopping. Their clients reconnect."""
        self._is_stopping.set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with SpooledTemporaryFile(BODY_IN_MEMORY_BYTES) as body:
            if status := await _read_body(scope, receive, body):
                await _refuse(scope, send, status)
                return
            reply = _Reply(receive, send)
            try:
                rest = await reply.loop.run_in_executor(self._threads, self._call_view, _environ(scope, body), reply)
                if rest is None:
                    return
                if not isinstance(rest, bytes):
                    await self._stream(rest, reply)
                await reply.write(rest if isinstance(rest, bytes) else b"", is_last=True)
            finally:
                reply.disconnect.cancel()

    def _call_view(self, environ: dict[str, Any], reply: "_Reply") -> bytes | StreamingHttpResponse | None:
        """Returns what is left to send, or None if the client has gone."""
        response: Any = self._site(environ, reply.start)
        try:
            if isinstance(response, HttpResponse):
                return response.content
            if isinstance(response, EventStream) or getattr(response, "is_async", False):
                return cast(StreamingHttpResponse, response)
            return b"" if all(map(reply.write_from_thread, response)) else None
        finally:
            if hasattr(response, "close"):
                response.close()  # on this thread, since Django then tidies the thread's database connection

    async def _stream(self, response: StreamingHttpResponse, reply: "_Reply") -> None:
        async def pump() -> None:
            parts: Any = aiter(response)
            async with aclosing(parts):
                async for part in parts:
                    if not await reply.write(part):
                        return

        pumping, stopping = asyncio.create_task(pump()), asyncio.create_task(self._is_stopping.wait())
        try:
            await asyncio.wait([pumping, stopping, reply.disconnect], return_when=asyncio.FIRST_COMPLETED)
            if pumping.done():
                pumping.result()
        finally:
            pumping.cancel()
            stopping.cancel()


class _Reply:
    def __init__(self, receive: Receive, send: Send) -> None:
        self.loop = asyncio.get_running_loop()
        self.disconnect = asyncio.ensure_future(receive())  # the one message that can follow the request's body
        self._send = send
        self._unsent: list[Message] = []

    def start(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None, /) -> Callable[[bytes], object]:
        """WSGI's `start_response`."""
        encoded = [(name.encode("latin-1"), value.strip().encode("latin-1")) for name, value in headers]
        self._unsent = [{"type": "http.response.start", "status": int(status[:3]), "headers": encoded}]
        return self.write_from_thread

    async def write(self, data: bytes, *, is_last: bool = False) -> bool:
        """False if the client has gone, or has stopped reading."""
        messages = [*self._unsent, {"type": "http.response.body", "body": data, "more_body": not is_last}]
        self._unsent = []
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                for message in messages:
                    await self._send(message)
        except TimeoutError:
            return False
        return not self.disconnect.done()

    def write_from_thread(self, data: bytes) -> bool:
        return asyncio.run_coroutine_threadsafe(self.write(data), self.loop).result()


def _brings_files(scope: Scope) -> bool:
    """A batch's file is not meant: it has a limit of its own, which its page explains."""
    is_multipart = dict(scope["headers"]).get(b"content-type", b"").lower().startswith(b"multipart/")
    return is_multipart and not scope["raw_path"].startswith(b"/batches/")


async def _refuse(scope: Scope, send: Send, status: int) -> None:
    kind, body = b"text/plain", b""
    if status == 413 and _brings_files(scope):
        body = (detail := upload_too_large()).encode()
        if scope["raw_path"].startswith(b"/api/"):
            problem = {"type": "about:blank", "title": HTTPStatus(413).phrase, "status": 413, "detail": detail}
            kind, body = b"application/problem+json", json.dumps(problem | {"errors": []}).encode()
    headers = [(b"connection", b"close"), (b"content-type", kind), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _read_body(scope: Scope, receive: Receive, body: IO[bytes]) -> int | None:
    """Returns a status to refuse the request with. A slow upload is read here, so that it holds no thread."""
    usual = max(MAX_BODY_BYTES, 2 * config().max_batch_bytes, config().max_request_bytes)
    limit = max_upload_bytes() if _brings_files(scope) else usual
    declared = int(dict(scope["headers"]).get(b"content-length", 0))
    while max(declared, body.tell()) <= limit:
        try:
            async with asyncio.timeout(STALLED_SECONDS):
                message = await receive()
        except TimeoutError:
            return 408
        if message["type"] == "http.disconnect":
            return 400
        body.write(message.get("body", b""))
        if body.tell() <= limit and not message.get("more_body"):
            return None
    return 413


def _environ(scope: Scope, body: IO[bytes]) -> dict[str, Any]:
    headers: dict[str, str] = {}
    for name, value in scope["headers"]:
        if b"_" not in name:  # it could pass for a header that the proxy sets
            key, text = name.decode("latin-1").upper().replace("-", "_"), value.decode("latin-1")
            headers[key] = f"{headers[key]}{'; ' if key == 'COOKIE' else ', '}{text}" if key in headers else text
    length = body.tell()  # also of a chunked request, which declares none
    body.seek(0)
    return {
        **{f"HTTP_{key}": text for key, text in headers.items() if key not in ("CONTENT_TYPE", "CONTENT_LENGTH")},
        "CONTENT_TYPE": headers.get("CONTENT_TYPE", ""),
        "CONTENT_LENGTH": str(length),
        "REQUEST_METHOD": scope["method"],
        "SCRIPT_NAME": "",
        "PATH_INFO": unquote_to_bytes(scope["raw_path"]).decode("latin-1"),
        "QUERY_STRING": scope["query_string"].decode("latin-1"),
        "REMOTE_ADDR": scope["client"][0] if scope["client"] else "",
        "SERVER_NAME": scope["server"][0],
        "SERVER_PORT": str(scope["server"][1]),
        "SERVER_PROTOCOL": f"HTTP/{scope['http_version']}",
        "wsgi.version": (1, 0),
        "wsgi.url_scheme": scope["scheme"],
        "wsgi.input": body,
        "wsgi.errors": sys.stderr,
        "wsgi.multithread": True,
        "wsgi.multiprocess": True,
        "wsgi.run_once": False,
        "wsgi.file_wrapper": lambda file, _=0: FileWrapper(file, FILE_BLOCK_BYTES),
    }
