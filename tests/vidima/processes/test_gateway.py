"""The ASGI application, called as a server would call it."""

import asyncio
import threading

import pytest
from django.http import HttpResponse, StreamingHttpResponse

from vidima.processes import gateway
from vidima.processes.gateway import Gateway
from vidima.processes.web import behind


def site(view):
    def application(environ, start_response):
        response = view(environ)
        start_response("200 OK", list(response.items()))
        return response

    return Gateway(application, threads=1)


class Request:
    """The response waits in a queue of one message, as it would for a client that reads slowly."""

    def __init__(self, application, path="/", headers=(), body=(b"",), client="10.0.0.1"):
        scope = {
            "type": "http", "method": "POST", "http_version": "1.1", "scheme": "http", "raw_path": path.encode(),
            "query_string": b"", "client": (client, 5), "server": ("127.0.0.1", 80),
            "headers": [(name.encode(), value.encode()) for name, value in headers],
        }  # fmt: skip
        self._sent, self._received = asyncio.Queue(), asyncio.Queue(1)
        for number, part in enumerate(body, 1):
            self._sent.put_nowait({"type": "http.request", "body": part, "more_body": number < len(body)})
        self.task = asyncio.create_task(application(scope, self._sent.get, self._received.put))

    async def next(self):
        message = await asyncio.wait_for(self._received.get(), 60)
        return message.get("status") or message.get("body", b"")

    async def whole(self):
        return await self.next(), await self.next()

    async def leave(self):
        self._sent.put_nowait({"type": "http.disconnect"})
        while not self.task.done():
            await asyncio.wait([self.task, reading := asyncio.create_task(self.next())], return_when="FIRST_COMPLETED")
            reading.cancel()


def environ_of(proxy=None, **request):
    seen = {}

    def view(environ):
        seen.update(environ, body=environ["wsgi.input"].read())
        return HttpResponse("ok")

    async def main():
        return await Request(behind(proxy, site(view)), **request).whole()

    return asyncio.run(main())[0], seen


@pytest.mark.parametrize(
    ("proxy", "addresses", "client"),
    [
        (None, "1.1.1.1", None),
        ("10.0.0.2", "1.1.1.1", None),
        ("10.0.0.1", "6.6.6.6, 1.1.1.1:443", "1.1.1.1"),
        ("*", "6.6.6.6, [2001:db8::1]:443", "2001:db8::1"),
    ],
)
def test_only_what_the_proxy_wrote_is_believed(proxy, addresses, client):
    claims = {"x-forwarded-for": addresses, "x-forwarded-proto": "https", "x-forwarded-host": "a", "x_real_ip": "b"}
    _, seen = environ_of(proxy, headers=claims.items())
    assert (seen["REMOTE_ADDR"], seen["wsgi.url_scheme"]) == ((client, "https") if client else ("10.0.0.1", "http"))
    assert len([name for name in seen if name.startswith("HTTP_X_")]) == (2 if client else 0)


def test_a_server_on_both_kinds_of_address_knows_its_proxy():
    _, seen = environ_of("10.0.0.1", client="::ffff:10.0.0.1", headers=[("x-forwarded-proto", "https")])
    assert seen["wsgi.url_scheme"] == "https"


def test_a_chunked_body_gets_its_length_and_one_over_the_limit_reaches_no_view(monkeypatch, configure):
    monkeypatch.setattr(gateway, "MAX_BODY_BYTES", 10)
    configure(max_batch_bytes=1, max_request_bytes=1)
    _, seen = environ_of(body=[b"abc", b"de"])
    assert (seen["CONTENT_LENGTH"], seen["body"]) == ("5", b"abcde")
    assert environ_of(body=[b"abcdef"] * 2) == environ_of(headers=[("content-length", "11")], body=[]) == (413, {})


@pytest.mark.parametrize(("path", "start"), [("/start/invoices/", b"The files"), ("/api/v1/threads", b'{"type"')])
def test_too_large_an_upload_is_refused_before_its_first_byte(path, start):
    async def send():
        headers = [("content-type", "multipart/form-data; boundary=b"), ("content-length", str(52 * 2**20))]
        return await Request(site(pytest.fail), path, headers, body=[]).whole()

    status, body = asyncio.run(send())
    assert (status, body.startswith(start), b"at most 50 MiB" in body) == (413, True, True)


def test_a_download_is_made_on_one_thread_as_it_is_read_and_stops_with_its_client():
    made, closed = [], threading.Event()

    def endless():
        try:
            while True:
                made.append(threading.current_thread())
                yield b"row"
        finally:
            closed.set()

    async def main():
        request = Request(site(lambda _: StreamingHttpResponse(endless())))
        assert [await request.next() for _ in range(3)] == [200, b"row", b"row"]
        assert len(made) <= 5
        await request.leave()

    asyncio.run(main())
    assert closed.is_set() and len(set(made)) == 1


def test_open_streams_hold_no_thread_and_end_with_their_client_or_the_server():
    async def idle():
        yield b"open"
        await asyncio.Event().wait()

    async def main():
        application = site(lambda env: StreamingHttpResponse(idle()) if env["PATH_INFO"] == "/s" else HttpResponse("a"))
        first, second = Request(application, "/s"), Request(application, "/s")
        assert await first.whole() == await second.whole() == (200, b"open")
        assert await Request(application).whole() == (200, b"a")
        await first.leave()
        application.end_streams()
        assert await second.next() == b""
        await second.task

    asyncio.run(main())
