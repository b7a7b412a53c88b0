"""Version 1 of the API: its routers, its OpenAPI document and its URLs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseBase
from django.urls import URLPattern, path, re_path
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation
from ninja.parser import Parser

from vidima.api import base, bundles, files, flows, metrics, requests, threads
from vidima.api.auth import Bearer
from vidima.api.base import Problem
from vidima.api.reference import reference_page
from workflow.definition.stored_json import read_json
from workflow.teams import NOTHING, scoped
from workflow.web.permissions import public, streamed_in_scope

ERRORS = {
    401: "The token is missing, unknown, expired or revoked.",
    403: "The token's account may not do this.",
    404: "The resource does not exist.",
    409: "The current state does not allow this. Nothing changed.",
    422: "A value is invalid; `errors` names each.",
    429: "Too many calls; `Retry-After` says how many seconds to wait.",
    503: "The database does not answer.",
    507: "The server's disk is full.",
}
BODY_ERRORS = {400: "The body is not JSON.", 413: "The body is too large."}


class StrictJSON(Parser):
    def parse_body(self, request: HttpRequest) -> Any:
        return read_json(request.body)


class Document(OpenAPISchema):
    """Adds what ninja cannot see: each operation's roles, and the problems that it may answer with."""

    def operation_details(self, operation: Operation) -> dict[str, Any]:
        details = super().operation_details(operation)
        (bearer,) = operation.auth_callbacks
        assert isinstance(bearer, Bearer)
        details["x-roles"] = list(bearer.roles)
        content = {base.MEDIA_TYPE: {"schema": self._create_ref_schema(base.ProblemDocument, "serialization")}}
        for status, meaning in sorted((ERRORS | (BODY_ERRORS if "requestBody" in details else {})).items()):
            details["responses"][status] = {"description": meaning, "content": content}
        return details


class API(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        return operation.view_func.__name__

    def get_openapi_schema(self, *, path_prefix: str | None = None, path_params: Any = None) -> OpenAPISchema:
        return Document(self, self.get_root_path({}) if path_prefix is None else path_prefix)


api = API(title="Vidima", version="1", urls_namespace="vidima_api", docs_url=None, parser=StrictJSON())

for module in (threads, requests, files, flows, bundles, metrics):
    api.add_router("", module.router)
for kind in (Exception, Http404, HttpError, AuthenticationError, ValidationError):
    api.add_exception_handler(kind, base.error_response)


@public
@require_safe
def reference(request: HttpRequest) -> HttpResponse:
    return reference_page(request, api, ERRORS | BODY_ERRORS)


def as_api(view: Callable[..., HttpResponseBase]) -> Callable[..., HttpResponseBase]:
    @wraps(view)
    def answer(request: HttpRequest, **arguments: Any) -> HttpResponseBase:
        with scoped(NOTHING):  # until `Bearer` has admitted the caller
            response = streamed_in_scope(view(request, **arguments))
        if response.status_code == 405:  # which ninja answers in plain text, without its exception handlers
            allowed = response["Allow"]
            return Problem(405, f"This address takes {allowed}.", headers={"Allow": allowed}).response()
        return response

    # A host site may send everyone without a session to sign in, and wrap each request in a transaction.
    return login_not_required(non_atomic_requests(csrf_exempt(never_cache(answer))))


def _unknown(request: HttpRequest) -> HttpResponse:
    return Problem(404, "The API has no such address. Ids are UUIDs, and no address ends in a slash.").response()


app_name = api.urls_namespace

urlpatterns = [
    path("", reference, name="api-root"),  # ninja finds its prefix by this name
    path("docs", reference, name="reference"),
    *(
        URLPattern(route.pattern, as_api(route.callback), name=route.name)
        for route in api.urls[0]
        if isinstance(route, URLPattern) and route.name != "api-root"
    ),
    re_path("", as_api(_unknown)),
]
