"""The web process: waitress, on a socket that the supervisor may have bound."""

import signal
import socket
from collections.abc import Callable
from http.client import HTTPConnection, HTTPException
from typing import Any

from django.http import HttpRequest, HttpResponse

from workflow.errors import Refused
from workflow.signals import run_deferred
from workflow.web.http import healthz

LOOPBACK = "127.0.0.1"
PROXY_HEADERS = "x-forwarded-for x-forwarded-proto"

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
    import waitress
    from django.core.servers.basehttp import get_internal_wsgi_application

    application = get_internal_wsgi_application()
    run_deferred()

    # waitress answers KeyboardInterrupt by letting the running requests finish.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # From any other address these headers are dropped, so a visitor cannot claim HTTPS or someone else's address.
    behind: dict[str, Any] = {"trusted_proxy": proxy, "trusted_proxy_headers": PROXY_HEADERS} if proxy else {}
    waitress.serve(application, sockets=[listener], threads=threads, ident="vidima", asyncore_use_poll=True, **behind)


def is_healthy(port: int) -> bool:
    connection = HTTPConnection(LOOPBACK, port, timeout=2)
    try:
        connection.request("GET", "/healthz")
        return connection.getresponse().status < 500
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()
