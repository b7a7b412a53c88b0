from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from workflow.definition.graph import Graph


@click.command("check")
@click.argument("wanted", metavar="[FLOW | FILE.py]...", nargs=-1)
@click.option("--draw", type=click.Choice(["svg", "mermaid"], case_sensitive=False), help="Print one flow's graph.")
@click.option("--version", type=int, help="This version alone. A drawing is otherwise of the newest.")
@click.option("--strict", is_flag=True, help="Fail if no gate guards a non-idempotent node.")
def command(wanted: tuple[str, ...], draw: str | None, version: int | None, strict: bool) -> None:
    """Load flows, and print their paths and worst cases.

    Paths, steps and calls are counted from one person's decision to the next. This needs no database, and runs no node.
    """
    graphs = _load(wanted, version)

    from workflow.analysis.report import report
    from workflow.analysis.stretches import unguarded

    click.echo(_drawing(graphs, draw) if draw else "\n\n".join("\n".join(report(graph)) for graph in graphs))
    if strict and (bare := [f"{name} in {graph.name}" for graph in graphs for name in unguarded(graph)]):
        raise click.ClickException(f"No gate guards {', '.join(bare)}.")


def _load(wanted: tuple[str, ...], version: int | None) -> "list[Graph]":
    from vidima.cli.site import adopt_flows, use_flows
    from workflow.definition.loading import flow_named, flows

    if files := [each for each in wanted if each.endswith(".py")]:
        use_flows(*files)
    else:
        adopt_flows()
    names = {flow_named(each).name for each in wanted if each not in files}
    graphs = [flow.graph for flow in flows() if flow.name in names or not names]
    if not graphs:
        raise click.ClickException("No flow is loaded. Give its .py file, or name it in VIDIMA_FLOWS.")
    if not (chosen := [graph for graph in graphs if version in (None, graph.version)]):
        loaded = ", ".join(f"{graph.name} version {graph.version}" for graph in graphs)
        raise click.ClickException(f"Version {version} is not loaded. These are: {loaded}.")
    return chosen


def _drawing(graphs: "list[Graph]", form: str) -> str:
    from workflow.analysis.mermaid import mermaid
    from workflow.drawing import draw

    if len(names := sorted({graph.name for graph in graphs})) > 1:
        raise click.UsageError(f"Say which flow to draw: {', '.join(names)}.")
    return draw(graphs[-1], standalone=True) if form == "svg" else mermaid(graphs[-1])
