"""Commands for writing flows: new, check, move and replay."""

import json
import keyword
import re
import shlex
import sys
from collections import Counter
from contextlib import redirect_stdout
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Any

import click

from vidima.cli import base
from vidima.cli.base import join_site, printable, require_database
from workflow.errors import Refused

if TYPE_CHECKING:
    from workflow.definition.graph import Graph

SAME, DIFFERS, NO_RECORDING, UNREADABLE = "same", "differs", "no_recording", "cannot_replay"


@click.command("check")
@click.argument("wanted", metavar="[FLOW | FILE.py]...", nargs=-1)
@click.option("--draw", type=click.Choice(["svg", "mermaid"], case_sensitive=False), help="Print one flow's graph.")
@click.option("--version", type=int, help="This version alone. A drawing is otherwise of the newest.")
@click.option("--strict", is_flag=True, help="Fail if no gate guards a non-idempotent node.")
@click.option("--database", is_flag=True, help="Check the flows against the threads that exist. It changes nothing.")
def check_command(wanted: tuple[str, ...], draw: str | None, version: int | None, strict: bool, database: bool) -> None:
    """Load flows, and print their paths and worst cases.

    Paths, steps and calls are counted from one person's decision to the next. This runs no node, and needs a database
    only with --database.
    """
    if database and draw:
        raise click.UsageError("Give either --database or --draw.")
    if database:
        require_database()
        join_site()
    graphs = _load(wanted, version)

    from workflow.analysis import report, unguarded

    if database:
        _check_deploy({graph.name for graph in graphs} if wanted else None)
    else:
        click.echo(_drawing(graphs, draw) if draw else "\n\n".join("\n".join(report(graph)) for graph in graphs))
    if strict and (bare := [f"{name} in {graph.name}" for graph in graphs for name in unguarded(graph)]):
        raise click.ClickException(f"No gate guards {', '.join(bare)}.")


def _check_deploy(names: set[str] | None) -> None:
    from workflow.moves import check_deploy

    findings = list(check_deploy(names))
    for finding in findings:
        click.echo("\n  ".join(map(printable, [finding.heading, *finding.details])))
    if any(finding.is_problem for finding in findings):
        raise click.ClickException("Some threads could not go on after this deploy.")


def _load(wanted: tuple[str, ...], version: int | None) -> "list[Graph]":
    from vidima.installation import adopt_flows, use_flows
    from workflow.runtime.registry import flow_named, flows, refuse_load_problems

    if files := [each for each in wanted if each.endswith(".py")]:
        use_flows(*files)
    else:
        adopt_flows()
    refuse_load_problems()
    names = {flow_named(each).name for each in wanted if each not in files}
    graphs = [flow.graph for flow in flows() if flow.name in names or not names]
    if not graphs:
        raise click.ClickException("No flow is loaded. Give its .py file, or name it in VIDIMA_FLOWS.")
    if not (chosen := [graph for graph in graphs if version in (None, graph.version)]):
        loaded = ", ".join(f"{graph.name} version {graph.version}" for graph in graphs)
        raise click.ClickException(f"Version {version} is not loaded. These are: {loaded}.")
    return chosen


def _drawing(graphs: "list[Graph]", form: str) -> str:
    from workflow.analysis import mermaid
    from workflow.drawing import draw

    if len(names := sorted({graph.name for graph in graphs})) > 1:
        raise click.UsageError(f"Say which flow to draw: {', '.join(names)}.")
    return draw(graphs[-1], standalone=True) if form == "svg" else mermaid(graphs[-1])


@click.command("move")
@click.argument("flow")
@click.option(
    "--from", "version", type=click.IntRange(1, 2**31 - 1), required=True, help="The version that they are on."
)
@click.option("--failed", is_flag=True, help="Also move failed threads that can be retried.")
@click.option("--dry-run", is_flag=True, help="Print what would happen, and change nothing.")
@click.option("--reason", help="The reason, which is signed for the audit record. A dry run needs none.")
def move_command(flow: str, version: int, failed: bool, dry_run: bool, reason: str | None) -> None:
    """Move a version's live threads to the newest version.

    Exits 1 if any is left behind, and says why. It is safe to run again, also after an interruption.
    """
    if reason is None and not dry_run:
        raise click.UsageError("Give --reason, or --dry-run.")

    join_site()

    from vidima.cli.progress import progress_bar
    from workflow.machine.enums import Actor
    from workflow.moves import THREADS_NAMED, Mover, some_of
    from workflow.text import count_of

    mover = Mover(flow, version, with_failed=failed)
    ids = list(mover.threads())
    with progress_bar() as progress, redirect_stdout(sys.stderr):  # the migration's function may print
        tracked = (
            progress.track(ids, description="Planning" if dry_run else "Moving") if len(ids) > THREADS_NAMED else ids
        )
        if dry_run:
            report = mover.preview(tracked)
        else:
            report = mover.move(tracked, by=Actor.command(), authenticated="command", reason=reason or "")
    moved, left = ("Would move", "Would leave") if dry_run else ("Moved", "Left")
    headings = [
        (f"{moved} {count_of(report.moved_count, 'thread')} of {flow} to version {mover.flow.version}.", report.moved),
        *(
            [(f"{left} {count_of(report.left_count, 'thread')} on version {version}.", report.left)]
            if report.left
            else []
        ),
    ]
    for heading, groups in headings:
        click.echo(heading)
        for text, threads in groups.items():
            click.echo(f"  {len(threads):,}: {printable(text)}\n    {some_of(threads)}")
    if report.left:
        raise click.exceptions.Exit(1)


@click.command("new")
@click.argument("name", default="refunds")
@click.option("--in", "folder", type=click.Path(file_okay=False, path_type=Path), default=".", help="Where to write.")
def new_command(name: str, folder: Path) -> None:
    """Write a starter flow, NAME.py, and its test."""
    name = name.removesuffix(".py")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,49}", name):
        raise click.BadParameter("use letters, digits, - and _, and start with a letter.", param_hint="NAME")
    module = name.lower().replace("-", "_")
    flow, test = folder / f"{module}.py", folder / f"test_{module}.py"
    if there := next(filter(Path.exists, (flow, test)), None):
        raise click.ClickException(f"{there} is already there. Nothing was written.")
    if keyword.iskeyword(module) or find_spec(module):
        raise click.BadParameter(f"`import {module}` means something else already. Try {name}_flow.", param_hint="NAME")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, source in ((flow, "flow.py.txt"), (test, "test_flow.py.txt")):
            template = Template((files("vidima") / "starter" / source).read_text(encoding="utf-8"))
            path.write_text(template.substitute(name=name, module=module), encoding="utf-8")
            click.echo(path)
    except OSError as error:
        raise click.ClickException(f"Cannot write to {folder}: {error.strerror}.") from error
    next_steps = [
        f"pytest {shlex.quote(str(test))}",
        "vidima user add NAME --role operator --role reviewer",
        f"VIDIMA_FLOWS={shlex.quote(str(flow))} vidima up",
    ]
    click.echo("\n  ".join(["Next:", *next_steps]), err=True)


@click.command("replay")
@click.argument("threads", metavar="[THREAD]...", nargs=-1)
@click.option("--flow", "flow_name", metavar="FLOW", help="Replay every thread of this flow that is not erased.")
@click.option("--pinned", is_flag=True, help="Use the version of the flow that each thread ran on, not the newest.")
@base.as_json
def replay_command(threads: tuple[str, ...], flow_name: str | None, pinned: bool, as_json: bool) -> None:
    """Run the current code on a thread's recording, and compare.

    It calls no model, tool or effect, and does not change the thread. Exits 0 if path and state are the same.
    """
    if bool(threads) == bool(flow_name):
        raise click.UsageError("Give either threads or --flow.")

    join_site()

    from vidima.cli.progress import progress_bar

    ids = list(threads) or _threads_of(flow_name or "")
    if len(ids) == 1:
        results = [_replayed(ids[0], pinned)]
    else:
        with progress_bar() as progress:
            results = [_replayed(id, pinned) for id in progress.track(ids, description="Replaying")]
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        _describe(results)
    if any(result["result"] != SAME for result in results):
        raise click.exceptions.Exit(1)


def _threads_of(flow_name: str) -> list[str]:
    from workflow.models import Thread
    from workflow.runtime.registry import flow_named

    found = Thread.objects.filter(flow=flow_named(flow_name).name, erased_at=None).order_by("created_at")
    if ids := [str(id) for id in found.values_list("id", flat=True)]:
        return ids
    raise Refused(f"{flow_name} has no thread to replay.")


def _replayed(id: str, pinned: bool) -> dict[str, Any]:
    from audit.replay import replay, transcript_of
    from workflow.runtime.registry import flow_named
    from workflow.store.queries import code_of

    blank: dict[str, Any] = {"thread": id, "result": SAME, "at": None, "step": None, "how": []}
    try:
        original = transcript_of(id)
        with redirect_stdout(sys.stderr):  # nodes may print
            outcome = replay(original, code_of(original.thread) if pinned else flow_named(original.thread.flow))
    except Refused as refusal:
        return blank | {"result": UNREADABLE, "how": [str(refusal)]}
    if (difference := outcome.difference) is None:
        return blank
    result = NO_RECORDING if outcome.lacks_recording else DIFFERS
    return blank | {"result": result, "at": str(difference), "step": difference.step, "how": difference.how}


def _describe(results: list[dict[str, Any]]) -> None:

    headings = {
        DIFFERS: "differs at {at}:",
        NO_RECORDING: "lacks a recording at {at}:",
        UNREADABLE: "cannot be replayed:",
    }
    for result in (each for each in results if each["result"] != SAME):
        lines = [f"{result['thread']} {headings[result['result']].format(**result)}", *result["how"]]
        click.echo("\n  ".join(map(printable, lines)), err=result["result"] == UNREADABLE)
    counts = Counter(result["result"] for result in results)
    if len(results) > 1:
        click.echo(f"{counts[SAME]:,} of {len(results):,} threads replay alike.")
    elif counts[SAME]:
        click.echo(f"{results[0]['thread']} replays alike: path and state agree.")
