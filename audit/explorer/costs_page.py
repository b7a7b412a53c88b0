"""`/audit/costs/`: cost over time, and by flow, node, model and prompt version."""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.http import HttpRequest, HttpResponse
from django.views.decorators.http import require_safe

from audit.explorer import charts
from audit.explorer.across import Across
from audit.explorer.amounts import Amount, Row, amounts, grouped, total
from audit.explorer.filters import Filters
from audit.explorer.periods import periods
from audit.explorer.threads_page import DEAREST
from workflow.web.roles import AUDITORS, requires

_DEAREST_SHOWN = 5


class Line(NamedTuple):
    name: str
    detail: str
    href: str
    amount: Amount
    bar: list[charts.Segment]


class Breakdown(NamedTuple):
    title: str
    keys: tuple[str, ...]  # each is also a filter
    detail: Callable[..., str] = lambda *_: ""


_BREAKDOWNS = (
    Breakdown("Flow", ("flow", "version"), lambda _, version: f"v{version}"),
    Breakdown("Node", ("node", "flow"), lambda _, flow: flow),
    Breakdown("Model", ("model",)),
    Breakdown("Prompt version", ("prompt",)),
)


@requires(*AUDITORS)
@require_safe
def costs(request: HttpRequest) -> HttpResponse:
    across = Across(request)
    filters = across.filters
    lines = across.selection.cost_lines()
    context: dict[str, Any] = {"too_many": lines is None}
    if lines is not None and (by_day := grouped(lines, "day")):
        rows = grouped(lines, "flow", "version", "node", "model", "prompt")
        context |= {
            "total": total(rows),
            "breakdowns": [(each.title, _lines(each, rows, filters)) for each in _BREAKDOWNS],
            "by_cost": True,
            **_over_time(by_day, filters),
            **across.listing(list(across.selection.entries().order_by(*DEAREST)[:_DEAREST_SHOWN])),
        }
    return across.render("vidima/audit/costs.html", context)


def _lines(breakdown: Breakdown, rows: list[Row], filters: Filters) -> list[Line]:
    found = amounts(rows, lambda row: tuple(row[key] for key in breakdown.keys))
    longest = max((amount.total for amount in found.values()), default=0)
    return [
        Line(
            name=key[0] or "Tools",
            detail=breakdown.detail(*key),
            href=key[0] and filters.link("threads", order="cost", **dict(zip(breakdown.keys, key, strict=True))),
            amount=amount,
            bar=charts.bar(amount, longest),
        )
        for key, amount in sorted(found.items(), key=lambda pair: (-pair[1].total, pair[0]))
    ]


def _over_time(by_day: list[Row], filters: Filters) -> dict[str, Any]:
    days = [row["day"] for row in by_day]
    given = filters.given
    unit, spans = periods(min(days), max(days))
    found = amounts(by_day, lambda row: next(span for span in spans if row["day"] <= span.last))
    longest = max(amount.total for amount in found.values())
    lines = []
    for span in spans:
        # A week or a month can reach past the dates that were asked for.
        since = max(span.first, given.get("since", span.first))
        until = min(span.last, given.get("until", span.last))
        href = filters.link("threads", since=since, until=until, order="cost") if found[span].calls else ""
        lines.append(Line(span.name, "", href, found[span], charts.bar(found[span], longest)))
    columns, ticks = charts.columns([line.amount for line in lines])
    return {
        "unit": unit,
        "chart": list(zip(spans, lines, columns, strict=True)),
        "ticks": ticks,
        "over_time": [line for line in reversed(lines) if line.amount.calls],
    }
