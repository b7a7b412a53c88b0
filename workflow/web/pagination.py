"""Pagination for pages and the API.

Database rows are paged by cursor: a late page costs as little as the first, and new rows do not shift the pages.
Lists that are computed in memory use Django's `Paginator`. `vidima/parts/pager.html` shows the links of either.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.core.exceptions import ValidationError
from django.core.paginator import Paginator
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest

T = TypeVar("T")
Row = TypeVar("Row", bound=Model)

PAGE_SIZE = 50
END = "end"  # `?before=end` is the last page


@dataclass(frozen=True)
class Page(Generic[T]):
    """The rows of one page, and the URLs of the pages around it."""

    rows: list[T]
    name: str
    first: str
    previous: str | None
    next: str | None
    last: str


def paginate(
    request: HttpRequest, rows: QuerySet[Row], order: Sequence[str], *, name: str = "", size: int = PAGE_SIZE
) -> Page[Row]:
    """The page that `?after=` or `?before=` asks for, or the first page if that one is empty.

    The last field of `order` is the cursor, and must be unique among `rows`. `name` separates two lists on one page.
    """
    after, before = (f"{name}_after", f"{name}_before") if name else ("after", "before")

    def url(**cursor: object) -> str:
        return url_with(request, **({after: None, before: None} | cursor))

    backwards = before in request.GET
    cursor = request.GET.get(before if backwards else after, "")
    direction = [_reversed(field) for field in order] if backwards else order
    remaining = rows.order_by(*direction) if cursor == END else rows_after(rows, direction, cursor)
    found = [] if remaining is None else list(remaining[: size + 1])
    has_rows_behind = bool(found) and cursor != END
    if not found:
        found = list(rows.order_by(*order)[: size + 1])
        backwards = False

    page = found[:size]
    has_more = len(found) > size
    key = order[-1].lstrip("-")
    if backwards:
        page.reverse()
    has_previous, has_next = (has_more, has_rows_behind) if backwards else (has_rows_behind, has_more)
    previous = url(**{before: getattr(page[0], key)}) if has_previous else None
    following = url(**{after: getattr(page[-1], key)}) if has_next else None
    return Page(page, name, url(), previous, following, url(**{before: END}))


def paginate_list(request: HttpRequest, items: Sequence[T], *, size: int = PAGE_SIZE) -> Page[T]:
    """The page that `?page=` asks for."""
    page = Paginator(items, size).get_page(request.GET.get("page"))
    previous = url_with(request, page=page.number - 1) if page.has_previous() else None
    following = url_with(request, page=page.number + 1) if page.has_next() else None
    last = url_with(request, page=page.paginator.num_pages)
    return Page(list(page), "", url_with(request, page=None), previous, following, last)


def rows_after(rows: QuerySet[Row], order: Sequence[str], cursor: object) -> QuerySet[Row] | None:
    """The rows that follow the cursor in `order`, or None if the cursor is invalid or names no row."""
    names = [field.lstrip("-") for field in order]
    field: Any = rows.model._meta.get_field(names[-1])
    try:
        position = [field.to_python(cursor)]
    except ValidationError:
        return None
    if len(names) > 1:
        # Search the whole table: the cursor's row may have left `rows`, for example after a change of status.
        position = list(
            rows.model._default_manager.filter(**{names[-1]: position[0]}).values_list(*names).first() or ()
        )
    if not position or None in position:
        return None
    return rows.filter(_after(order, position)).order_by(*order)


def url_with(request: HttpRequest, **parameters: object) -> str:
    """The request's URL with these query parameters replaced. None removes a parameter."""
    query = request.GET.copy()
    for name, value in parameters.items():
        query.setlist(name, [] if value is None else [str(value)])
    return f"{request.path}?{query.urlencode()}".removesuffix("?")


def _reversed(field: str) -> str:
    return field[1:] if field.startswith("-") else f"-{field}"


def _after(order: Sequence[str], position: Sequence[Any]) -> Q:
    name = order[0].lstrip("-")
    lookup = "lt" if order[0].startswith("-") else "gt"
    strictly = Q(**{f"{name}__{lookup}": position[0]})
    if len(order) == 1:
        return strictly
    # The redundant bound lets the database seek in its index instead of scanning up to the cursor.
    return Q(**{f"{name}__{lookup}e": position[0]}) & (strictly | _after(order[1:], position[1:]))
