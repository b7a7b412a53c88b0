"""`/mcp`: the Model Context Protocol, under the API's tokens, roles and limits. Its tools are in `mcp_tools`.

It keeps no session, so any web process can answer any request.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed, StreamingHttpResponse
from django.urls import path
from ninja.errors import AuthenticationError

from vidima.api.base import Problem, error_response
from vidima.api.threads import readers
from vidima.api.urls import as_api
from workflow.store.offload import offload

if TYPE_CHECKING:
    from vidima.api.mcp_tools import Wait


@as_api
def endpoint(request: HttpRequest) -> HttpResponseBase:
    from vidima.api.mcp_tools import Exchange  # the SDK is slow to import

    try:
        _admit(request)
        if request.method != "POST":
            return HttpResponseNotAllowed(["POST"])
        exchange = Exchange(request)
        response = exchange.answer()
    except Exception as error:
        return error_response(request, error)
    return _AnswerAfter(exchange.wait, request) if exchange.wait else response


urlpatterns = [path("", endpoint, name="vidima_mcp")]


def _admit(request: HttpRequest) -> None:
    # The protocol requires this check, against pages that make a browser call a local server.
    if (origin := request.headers.get("Origin")) and origin.partition("://")[2] != request.get_host():
        raise Problem(403, "A page of another site may not call this address.")
    if (caller := readers(request)) is None:
        raise AuthenticationError
    vars(request)["auth"] = caller


class _AnswerAfter(StreamingHttpResponse):
    """Answers the request once its thread's status has changed. Under ASGI it holds no thread meanwhile."""

    def __init__(self, wait: "Wait", request: HttpRequest) -> None:
        self._wait, self._asked = wait, request
        super().__init__(self._parts(), content_type="application/json")

    def __iter__(self) -> Iterator[bytes]:
        yield async_to_sync(self._body)()

    async def _parts(self) -> AsyncIterator[bytes]:
        yield await self._body()

    async def _body(self) -> bytes:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait.seconds), aclosing(self._wait.follower.__aiter__()) as batches:
                async for batch in batches:
                    if any(event.kind == "thread.status" and event.status != self._wait.status for event in batch):
                        break
        return (await offload(self._answer)).content

    def _answer(self) -> HttpResponse:
        from vidima.api.mcp_tools import Exchange

        return Exchange(self._asked, has_waited=True).answer()
