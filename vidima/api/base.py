"""What the API's operations share: errors as problem documents (RFC 9457), pages of lists, and common types."""

import logging
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Annotated, Any, Generic, TypeVar

from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.db import InterfaceError, OperationalError
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from ninja.errors import AuthenticationError, HttpError, ValidationError
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema

from review.actions import NotAllowed
from workflow.errors import DISK_FULL, FlowError, InvalidInput, Refused, Unverified, is_disk_full
from workflow.store.queries import NoSuchThread
from workflow.web.pagination import rows_after, url_with

MEDIA_TYPE = "application/problem+json"
MAX_ERRORS = 20

T = TypeVar("T")
Row = TypeVar("Row", bound=Model)
Limit = Annotated[int, Field(ge=1, le=200, description="The most items on a page.")]
# PostgreSQL cannot compare text that holds NUL.
Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]
# A string already, in the format that the commands print.
Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]

logger = logging.getLogger("vidima.api")


class Body(BaseModel):
    """An unknown field is refused."""

    model_config = ConfigDict(extra="forbid")


class FieldError(BaseModel):
    field: str = Field(description="Its path, such as `input.amount`.")
    message: str


class ProblemDocument(BaseModel):
    type: str
    title: str
    status: int
    detail: str = Field(description="What went wrong, in words that can be shown to a person.")
    errors: list[FieldError] = Field(description="The values at fault, if any.")


class Problem(Exception):
    def __init__(
        self, status: int, detail: str, *, errors: Sequence[FieldError] = (), headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.errors = list(errors)
        self.headers = dict(headers or {})

    def response(self) -> HttpResponse:
        title = HTTPStatus(self.status).phrase
        document = ProblemDocument(
            type="about:blank", title=title, status=self.status, detail=str(self), errors=self.errors
        )
        return HttpResponse(document.model_dump_json(), MEDIA_TYPE, status=self.status, headers=self.headers)


def invalid(problems: Mapping[str, str]) -> Problem:
    errors = [FieldError(field=field, message=message) for field, message in list(problems.items())[:MAX_ERRORS]]
    return Problem(422, "; ".join(f"{error.field}: {error.message}" for error in errors), errors=errors)


def error_response(request: HttpRequest, error: object) -> HttpResponse:
    if (problem := _request_problem(error) or _engine_problem(error)) is None:
        logger.error("%s %s failed.", request.method, request.path, exc_info=True)
        problem = Problem(500, "Something went wrong here. The server's log has the cause.")
    return problem.response()


def _request_problem(error: object) -> Problem | None:
    match error:
        case Problem():
            return error
        case AuthenticationError():
            return Problem(401, "Send a token, as `Authorization: Bearer ...`.", headers={"WWW-Authenticate": "Bearer"})
        case ValidationError():
            return invalid({_path(found["loc"]): found["msg"] for found in error.errors})
        case HttpError():  # ninja's own, for a body that it could not parse
            return Problem(error.status_code, f"The body is not JSON: {error.__cause__}.")
        case RequestDataTooBig():
            return Problem(413, "The body is larger than this site's DATA_UPLOAD_MAX_MEMORY_SIZE.")
        case SuspiciousOperation():
            return Problem(400, str(error))
    return None


def _engine_problem(error: object) -> Problem | None:
    match error:
        case Exception() if is_disk_full(error):
            logger.error(DISK_FULL)
            return Problem(507, DISK_FULL)
        case InvalidInput():
            return invalid({f"input.{name}": problem for name, problem in error.problems.items()})
        case NoSuchThread():
            return Problem(404, str(error))
        case NotAllowed():
            return Problem(403, str(error))
        case Refused() | FlowError():
            return Problem(409, str(error))
        case Unverified():
            return Problem(409, f"This thread's record cannot be trusted: {error}.")
        case OperationalError() | InterfaceError():
            return Problem(503, "The database does not answer.", headers={"Retry-After": "5"})
    return None


def _path(location: Sequence[str | int]) -> str:
    # ninja starts with where the value came from and, for a body, the name of the view's parameter.
    return ".".join(map(str, location[2 if location[0] == "body" else 1 :])) or "body"


class Page(BaseModel, Generic[T]):
    # The cursor is the last row's id, so rows that are added between pages do not shift them.
    items: list[T]
    next: str | None = Field(description="The URL of the next page, or null on the last.")

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        return f"{params[0].__name__}Page"


def page_of(
    request: HttpRequest, rows: QuerySet[Row], order: Sequence[str], *, after: object, limit: int
) -> tuple[list[Row], str | None]:
    """The rows that follow the cursor `after`, and the URL of the next page. `order` is as for `paginate`."""
    remaining = rows_after(rows, order, after) if after else rows.order_by(*order)
    if remaining is None:
        raise Problem(404, f"There is no {after} to list from.")
    found = list(remaining[: limit + 1])
    if len(found) <= limit:
        return found, None
    cursor = getattr(found[limit - 1], order[-1].lstrip("-"))
    return found[:limit], request.build_absolute_uri(url_with(request, after=cursor))
