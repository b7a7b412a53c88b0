"""The web process: uvicorn, on a socket that the supervisor may have bound."""

import resource
import signal
import socket
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException

from django.db import connections
from django.http import HttpRequest, HttpResponse

from vidima.processes.gateway import Application, Gateway, Receive, Scope, Send
from workflow.errors import Refused
from workflow.signals import run_deferred
from workflow.web.http import healthz

LOOPBACK = "127.0.0.1"
MAX_CONNECTIONS = 10_000
SPARE_FILES = 128  # for the database, uploads and static files
KEEP_ALIVE_SECONDS = 125  # longer than proxies usually keep a connection, so that they close it first
GRACE_SECONDS = 20

View = Callable[[HttpRequest], HttpResponse]


def answer_probes(rest_of_site: View) -> View:
    """Middleware. Load balancers ask for `/healthz` by address and over plain HTTP, which production would refuse."""
    return lambda request: healthz(request) if request.path_info == "/healthz" else rest_of_site(request)


def bind(port: int, host: str = LOOPBACK) -> socket.socket:
    """Take the port without listening yet, so that no connection is accepted before the site can answer."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise Refused(f"Cannot serve on {host}, port {port}: {error.strerror}. Choose another with --port.") from error
    return listener


def serve(listener: socket.socket, *, threads: int, proxy: str | None) -> None:
    import uvicorn
    from django.core.servers.basehttp import get_internal_wsgi_application

    gateway = Gateway(get_internal_wsgi_application(), threads=threads)
    run_deferred()
    connections.close_all()  # this thread now runs only the event loop
    # Connections inherit it. Without it, a response's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            gateway.end_streams()
            await super().shutdown(sockets)

    server = Server(
        uvicorn.Config(
            behind(proxy, gateway),
            interface="asgi3",
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            headers=[("server", "vidima")],
            limit_concurrency=_room_for_connections(),
            h11_max_incomplete_event_size=256 * 1024,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
    )
    for signum in (signal.SIGINT, signal.SIGTERM):
        # uvicorn raises the signal again once it has stopped, which would make the exit status a failure.
        signal.signal(signum, server.handle_exit)
    server.run([listener])


def behind(proxy: str | None, application: Application) -> Application:
    """Take the client's address and scheme from the headers of `proxy`, or with "*" of any peer.

    Other forwarded headers are dropped, so a visitor cannot claim HTTPS or someone else's address. With "*", uvicorn's
    own middleware would believe the first address of the list, which the visitor can write.
    """

    async def forwarded(scope: Scope, receive: Receive, send: Send) -> None:
        # A server on `::` sees an IPv4 peer with this prefix.
        peer = scope["client"] and scope["client"][0]
        is_trusted = bool(peer) and proxy in ("*", peer, peer.removeprefix("::ffff:"))
        trusted = (b"x-forwarded-for", b"x-forwarded-proto") if is_trusted else ()
        headers = [
            (name, value)
            for name, value in scope["headers"]
            if name in trusted or not name.startswith((b"forwarded", b"x-forwarded-"))
        ]
        last = {name: value.decode("latin-1").rpartition(",")[2].strip() for name, value in headers if name in trusted}
        if address := last.get(b"x-forwarded-for"):
            scope["client"] = (_without_port(address), 0)
        if (scheme := last.get(b"x-forwarded-proto", "").lower()) in ("http", "https"):
            scope["scheme"] = scheme
        await application({**scope, "headers": headers}, receive, send)

    return forwarded


def _without_port(address: str) -> str:
    if address.startswith("["):
        return address[1:].partition("]")[0]
    return address.partition(":")[0] if address.count(":") == 1 else address


def _room_for_connections() -> int:
    """Each open stream is a file, and a process may usually open just 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + SPARE_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if 0 <= soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(allowed - SPARE_FILES, allowed // 2)


def is_healthy(port: int) -> bool:
    connection = HTTPConnection(LOOPBACK, port, timeout=2)
    try:
        connection.request("GET", "/healthz")
        return connection.getresponse().status < 500
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
