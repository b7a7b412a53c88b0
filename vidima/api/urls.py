"""The OpenAPI document as a page. It is drawn on the server, so it needs no script and nothing from elsewhere.

The operations of version 1, put together, and their OpenAPI document.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from django.contrib.auth.decorators import login_not_required
from django.db.transaction import non_atomic_requests
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import URLPattern, path, re_path
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.text import slugify
from django.views.decorators.cache import never_cache
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_safe
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation
from ninja.parser import Parser

from vidima.api import base, bundles, flows, metrics, requests, threads
from vidima.api.auth import Bearer
from vidima.api.base import Problem
from workflow.definition.stored_json import read_json
from workflow.web.permissions import public

ERRORS = {
    401: "The token is missing, unknown, expired or revoked.",
    403: "The token's account may not do this.",
    404: "There is no such thing.",
    409: "As things stand, this cannot be done. Nothing changed.",
    422: "A value does not fit; `errors` names each.",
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

for module in (threads, requests, flows, bundles, metrics):
    api.add_router("", module.router)
for kind in (Exception, Http404, HttpError, AuthenticationError, ValidationError):
    api.add_exception_handler(kind, base.answer)


Schema = dict[str, Any]


class Member(NamedTuple):
    name: str
    place: str
    type: SafeString
    required: bool
    note: SafeString


@public
@require_safe
def reference(request: HttpRequest) -> HttpResponse:
    document = api.get_openapi_schema()
    shapes: dict[str, Schema] = document["components"]["schemas"]
    groups = defaultdict(list)
    for route, operations in document["paths"].items():
        for method, operation in operations.items():
            groups[operation["tags"][0]].append({"method": method.upper(), "path": route, **_draw(operation, shapes)})
    context = {
        "groups": dict(groups),
        "shapes": [(name, _anchor(name), _members(shapes[name])) for name in _answered_with(document, shapes)],
        "errors": [(status, _prose(meaning)) for status, meaning in sorted((ERRORS | BODY_ERRORS).items())],
        "root": request.build_absolute_uri(api.get_root_path({})),
    }
    return render(request, "vidima/api/reference.html", context)


def _draw(operation: Schema, shapes: dict[str, Schema]) -> dict[str, Any]:
    takes = [_member(each["name"], each["in"], each["schema"], each["required"]) for each in operation["parameters"]]
    for name in _named_in(operation.get("requestBody")):
        takes += _members(shapes[name], place="body")
    gives = [
        (status, _type(content["schema"]) if media == "application/json" else media)
        for status, response in operation["responses"].items()
        for media, content in response["content"].items()
        if status < 400
    ]
    note = _prose(operation.get("description", ""))
    return {**operation, "roles": operation["x-roles"], "note": note, "takes": takes, "gives": gives}


def _answered_with(document: Schema, shapes: dict[str, Schema]) -> list[str]:
    names = _named_in([each["responses"] for path in document["paths"].values() for each in path.values()])
    for name in names:  # which grows as it is walked
        names += [inner for inner in _named_in(shapes[name]) if inner not in names]
    return [name for name in names if "properties" in shapes[name] or "enum" in shapes[name]]


def _named_in(part: Any) -> list[str]:
    if isinstance(part, dict) and "$ref" in part:
        return [part["$ref"].rpartition("/")[2]]
    inner = part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()
    return list(dict.fromkeys(name for each in inner for name in _named_in(each)))


def _members(shape: Schema, place: str = "") -> list[Member]:
    if "enum" in shape:
        return [_member("one of", place, shape, required=True)]
    required = shape.get("required", ())
    return [_member(name, place, schema, name in required) for name, schema in shape["properties"].items()]


def _member(name: str, place: str, schema: Schema, required: bool) -> Member:
    default = f" Default: `{json.dumps(schema['default'])}`." if schema.get("default") else ""
    return Member(name, place, _type(schema), required, _prose(schema.get("description", "") + default))


def _type(schema: Schema) -> SafeString:
    if "$ref" in schema:
        (name,) = _named_in(schema)
        return format_html('<a href="#{}">{}</a>', _anchor(name), name)
    if "anyOf" in schema:
        return format_html_join(" or ", "{}", ((_type(each),) for each in schema["anyOf"]))
    if "enum" in schema:
        return format_html_join(", ", "<code>{}</code>", ((each,) for each in schema["enum"]))
    if "items" in schema:
        return format_html("list of {}", _type(schema["items"]))
    return format_html("{}", schema.get("format") or schema.get("type", "any"))


def _anchor(name: str) -> str:
    return f"shape-{slugify(name)}"


def _prose(text: str) -> SafeString:
    """Descriptions are Markdown, of which they use only backticks."""
    parts = enumerate(text.split("`"))
    return format_html_join("", "{}", ((format_html("<code>{}</code>", part) if n % 2 else part,) for n, part in parts))


def _as_api(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    @wraps(view)
    def answer(request: HttpRequest, **arguments: Any) -> HttpResponse:
        response = view(request, **arguments)
        if response.status_code == 405:  # which ninja answers in plain text, past its handlers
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
        URLPattern(route.pattern, _as_api(route.callback), name=route.name)
        for route in api.urls[0]
        if isinstance(route, URLPattern) and route.name != "api-root"
    ),
    re_path("", _as_api(_unknown)),
]
