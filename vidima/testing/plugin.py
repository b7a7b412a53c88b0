"""The pytest plugin that reports which edges the tests took. It does nothing unless one of its options is given."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pytest

EdgeKey = tuple[str, str, str]  # source, label, target

taken: dict[str, dict[EdgeKey, bool]] = {}  # by the flow's name and version


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vidima")
    group.addoption("--vidima-edges", action="store_true", help="list the edges of each flow that no test took")
    group.addoption("--vidima-all-edges", action="store_true", help="list them, and fail if there is one")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--vidima-edges") or config.getoption("--vidima-all-edges"):
        config.pluginmanager.register(EdgeReport())
        if config.pluginmanager.hasplugin("xdist"):
            config.pluginmanager.register(XdistCollector())


class EdgeReport:
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["vidima_edges"] = taken
        elif session.config.getoption("--vidima-all-edges") and not _all_taken():
            session.exitstatus = session.exitstatus or 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("edges")
        for line in _report():
            terminalreporter.line(line)


class XdistCollector:
    def pytest_testnodedown(self, node: Any) -> None:
        for flow, taken in getattr(node, "workeroutput", {}).get("vidima_edges", {}).items():
            note(flow, taken, [edge for edge in taken if taken[edge]])


def note(flow: str, ways: Iterable[EdgeKey], took: Iterable[EdgeKey]) -> None:
    known = taken.setdefault(flow, {})
    known |= {way: False for way in ways if way not in known}
    known |= {way: True for way in took if way in known}


def _all_taken() -> bool:
    return bool(taken) and all(all(ways.values()) for ways in taken.values())


def _report() -> Iterator[str]:
    if not taken:
        yield "No test ran a flow with vidima.testing."
    for flow, ways in sorted(taken.items()):
        missed = [way for way, was_taken in ways.items() if not was_taken]
        yield f"{flow}: {len(ways) - len(missed)} of {len(ways)} edges taken" + (". Not taken:" if missed else "")
        yield from (f"  {source} --{label}--> {target}" for source, label, target in missed)
