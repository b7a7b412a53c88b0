"""Lists come a page at a time. The cursor is the last row's id, so rows that arrive meanwhile shift nothing."""

from typing import Annotated, Any, Generic, TypeVar
from uuid import UUID

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest
from pydantic import BaseModel, Field

from vidima.api.problems import Problem

T = TypeVar("T")
Row = TypeVar("Row", bound=Model)

PAGE_SIZE = 50
Limit = Annotated[int, Field(ge=1, le=200, description="The most items on a page.")]
# PostgreSQL cannot compare text that holds NUL.
Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="The URL of the next page, or null on the last.")

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        return f"{params[0].__name__}Page"


def in_order(rows: QuerySet[Row], time: str, *, after: UUID | None, newest_first: bool) -> QuerySet[Row]:
    sign, past = ("-", "lt") if newest_first else ("", "gt")
    if after:
        # Looked up among all rows: it may have left this list since, as by a change of status.
        moment = rows.model._default_manager.filter(pk=after).values_list(time, flat=True).first()
        if moment is None:
            raise Problem(404, f"There is no {after} to list from.")
        rows = rows.filter(
            Q(**{f"{time}__{past}e": moment}), Q(**{f"{time}__{past}": moment}) | Q(**{f"pk__{past}": after})
        )
    return rows.order_by(sign + time, sign + "pk")


def cut(request: HttpRequest, rows: QuerySet[Row], limit: int, *, cursor: str = "pk") -> tuple[list[Row], str | None]:
    """The first page of `rows`, and the URL of the next."""
    found: list[Any] = list(rows[: limit + 1])
    if len(found) <= limit:
        return found, None
    query = request.GET.copy()
    query["after"] = str(getattr(found[limit - 1], cursor))
    return found[:limit], request.build_absolute_uri(f"?{query.urlencode()}")
