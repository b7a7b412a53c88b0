"""Paging by cursor: a page costs the same however deep it lies, and rows that arrive meanwhile do not shift it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest

Row = TypeVar("Row", bound=Model)

PAGE_SIZE = 50
END = "end"


@dataclass(frozen=True)
class Page(Generic[Row]):
    """Rows, and the addresses that `vidima/parts/pager.html` draws."""

    rows: list[Row]
    name: str
    first: str
    previous: str | None
    next: str | None
    last: str


def paginate(
    request: HttpRequest, rows: QuerySet[Row], order: Sequence[str], *, name: str = "", size: int = PAGE_SIZE
) -> Page[Row]:
    """The page that `?after=` or `?before=` asks for, or the first where that has no rows.

    The last field of `order` is the cursor, and must be unique among `rows`. `name` keeps apart two lists on one page.
    """
    after, before = (f"{name}_after", f"{name}_before") if name else ("after", "before")

    def address(**cursor: object) -> str:
        query = request.GET.copy()
        query.pop(after, None)
        query.pop(before, None)
        query.update({key: str(value) for key, value in cursor.items()})
        return f"{request.path}?{query.urlencode()}".removesuffix("?")

    backwards = before in request.GET
    cursor = request.GET.get(before if backwards else after, "")
    walk = [_reversed(field) for field in order] if backwards else order
    anchor = _anchor(rows, order, cursor)
    found: list[Row] = []
    if anchor or cursor == END:
        found = list(rows.filter(_beyond(walk, anchor) if anchor else Q()).order_by(*walk)[: size + 1])
    if not found:
        found = list(rows.order_by(*order)[: size + 1])
        backwards = False
        anchor = None

    page = found[:size]
    has_more = len(found) > size
    key = order[-1].lstrip("-")
    if backwards:
        page.reverse()
    has_previous, has_next = (has_more, bool(anchor)) if backwards else (bool(anchor), has_more)
    previous = address(**{before: getattr(page[0], key)}) if has_previous else None
    following = address(**{after: getattr(page[-1], key)}) if has_next else None
    return Page(page, name, address(), previous, following, address(**{before: END}))


def _reversed(field: str) -> str:
    return field[1:] if field.startswith("-") else f"-{field}"


def _anchor(rows: QuerySet[Row], order: Sequence[str], cursor: str) -> Sequence[Any] | None:
    """The cursor row's values for `order`. It may since have left `rows`, as by a change of status."""
    names = [field.lstrip("-") for field in order]
    field: Any = rows.model._meta.get_field(names[-1])
    try:
        key = field.to_python(cursor)
    except ValidationError:
        return None
    if len(names) == 1:
        return [key]
    anchor = rows.model._default_manager.filter(**{names[-1]: key}).values_list(*names).first()
    return None if anchor is None or None in anchor else anchor


def _beyond(order: Sequence[str], anchor: Sequence[Any]) -> Q:
    name = order[0].lstrip("-")
    past = "lt" if order[0].startswith("-") else "gt"
    strictly = Q(**{f"{name}__{past}": anchor[0]})
    if len(order) == 1:
        return strictly
    # The redundant bound lets the database seek in its index rather than scan up to the cursor.
    return Q(**{f"{name}__{past}e": anchor[0]}) & (strictly | _beyond(order[1:], anchor[1:]))
