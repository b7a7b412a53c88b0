"""The operations of version 1, put together, and their OpenAPI document."""

from typing import Any

from django.http import Http404, HttpRequest
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError, ValidationError
from ninja.openapi.schema import OpenAPISchema
from ninja.operation import Operation
from ninja.parser import Parser

from vidima.api import bundles, flows, metrics, problems, requests, threads
from vidima.api.access import Bearer
from workflow.definition.stored_json import read_json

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
        content = {problems.MEDIA_TYPE: {"schema": self._create_ref_schema(problems.ProblemDocument, "serialization")}}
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
    api.add_exception_handler(kind, problems.answer)
