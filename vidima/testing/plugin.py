"""The pytest options. Without them the plugin does nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vidima.testing import edges

if TYPE_CHECKING:
    import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vidima")
    group.addoption("--vidima-edges", action="store_true", help="list the edges of each flow that no test took")
    group.addoption("--vidima-all-edges", action="store_true", help="list them, and fail if there is one")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--vidima-edges") or config.getoption("--vidima-all-edges"):
        config.pluginmanager.register(EdgeReport())
        if config.pluginmanager.hasplugin("xdist"):
            config.pluginmanager.register(FromWorkers())


class EdgeReport:
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output["vidima_edges"] = edges.taken
        elif session.config.getoption("--vidima-all-edges") and not edges.all_taken():
            session.exitstatus = session.exitstatus or 1

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        terminalreporter.section("edges")
        for line in edges.report():
            terminalreporter.line(line)


class FromWorkers:
    def pytest_testnodedown(self, node: Any) -> None:
        for flow, taken in getattr(node, "workeroutput", {}).get("vidima_edges", {}).items():
            edges.note(flow, taken, [edge for edge in taken if taken[edge]])
