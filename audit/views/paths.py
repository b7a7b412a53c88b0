"""The paths page: the paths that a flow's threads take, with their outcomes and costs."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Context
from typing import Any

from django.db.models import Sum
from django.http import HttpRequest, HttpResponse
from django.utils.safestring import mark_safe
from django.views.decorators.http import require_safe

from audit.models import Path
from audit.views.search import Filters, SearchPage
from workflow.definition.graph import ENDINGS, NEXT, START
from workflow.drawing import Edge, EdgeMark, Marks, NodeMark, draw, percent
from workflow.models import Definition
from workflow.text import count_of
from workflow.web.pagination import paginate_list
from workflow.web.permissions import AUDITORS, requires

_PATHS_SHOWN = 25


@dataclass
class PathTotals:
    path: Path
    outcomes: Counter[str] = field(default_factory=Counter)
    nanos: int = 0
    unpriced: int = 0
    share: str = ""
    href: str = ""

    @property
    def threads(self) -> int:
        return self.outcomes.total()

    @property
    def mean(self) -> int:
        """The mean cost, to three significant figures."""
        return int(Context(prec=3).divide(self.nanos, self.threads))

    @property
    def endings(self) -> list[tuple[str, int]]:
        return self.outcomes.most_common()

    @property
    def choices(self) -> list[tuple[str, int]]:
        """The labels of the edges that a branch or gate chose, with their counts."""
        plain = (NEXT, "fork", "map", "join")
        return [(label, times) for _, label, _, times in self.path.edges if label not in plain]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(target for _, _, target, _ in self.path.edges if target not in ENDINGS))


@requires(*AUDITORS)
@require_safe
def paths(request: HttpRequest) -> HttpResponse:
    search = SearchPage(request)
    rows = search.selection.path_rows()
    context: dict[str, Any] = {"too_many": rows is None}
    if rows is not None:
        sums = rows.values_list("flow", "version", "path", "status").annotate(
            count=Sum("threads"), nanos=Sum("cost_nanos"), unpriced=Sum("unpriced_calls")
        )
        context |= _busiest(list(sums), search.filters) if sums else {}
    return search.render("vidima/audit/paths.html", context)


def _busiest(sums: list[Any], filters: Filters) -> dict[str, Any]:
    """The page draws one graph, so it shows the flow version with the most threads."""
    sizes: Counter[tuple[str, int]] = Counter()
    for flow, version, _, _, count, *_ in sums:
        sizes[flow, version] += count
    (flow, version), threads = max(sizes.items(), key=lambda pair: (pair[1], pair[0]))
    scope = {"flow": flow, "version": version}

    stored = Path.objects.filter(**scope).in_bulk()
    found = dict[str, PathTotals]()
    for _, _, path, status, count, nanos, unpriced in sums:
        if path in stored:
            way = found.setdefault(path, PathTotals(stored[path]))
            way.outcomes[status] += count
            way.nanos, way.unpriced = way.nanos + nanos, way.unpriced + unpriced
    ways = sorted(found.values(), key=lambda way: (-way.threads, -way.nanos, way.path.id))
    page = paginate_list(filters.request, ways, size=_PATHS_SHOWN)
    for way in page.rows:
        way.share = percent(way.threads / threads)
        way.href = filters.link("threads", path=way.path.id, **scope)

    graph = Definition.objects.filter(**scope).latest("created_at").graph
    return {
        **scope,
        "threads": threads,
        "ways": page,
        "path_count": len(ways),
        "picture": mark_safe(draw(graph, _marks(ways, threads, filters, scope))),
        "others": [(*key, count) for key, count in sorted(sizes.items()) if key != (flow, version)],
    }


def _marks(ways: list[PathTotals], threads: int, filters: Filters, scope: dict[str, Any]) -> Marks:
    edges = Counter[Edge]()
    nodes = Counter({START: threads})
    for way in ways:
        edges.update({Edge(*edge[:3]): way.threads for edge in way.path.edges})
        nodes.update({target: way.threads for _, _, target, _ in way.path.edges})

    def counted(count: int) -> str:
        return count_of(count, "thread")

    def link(**narrowed: str | None) -> str:
        return filters.link("threads", **scope, **narrowed)

    return Marks(
        {
            name: NodeMark(note=counted(count), hint=counted(count), href=link(node=None if name == START else name))
            for name, count in nodes.items()
        },
        {
            edge: EdgeMark(share=count / threads, hint=counted(count), href=link(edge=" ".join(edge)))
            for edge, count in edges.items()
        },
    )
