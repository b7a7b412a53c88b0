"""Commands for eval cases and eval runs."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from vidima.cli import base
from vidima.cli.base import join_site, on_site, print_table, printable
from workflow.errors import FlowError, Refused
from workflow.machine.enums import Actor

if TYPE_CHECKING:
    from audit.evals.checks import Check, Grader
    from audit.models import EvalRun
    from workflow.calls.model_call import Prompt


@click.group("case")
def case_command() -> None:
    """Manage the cases that `vidima eval` runs."""


@case_command.command()
@click.argument("threads", metavar="THREAD...", nargs=-1, required=True)
@click.option("--name", help="For one thread. By default a case is named after its thread's id.")
@click.option("--correction", is_flag=True, help="Expect a better draft than the one that was rejected or edited.")
def add(threads: tuple[str, ...], name: str | None, correction: bool) -> None:
    """Make a case of each thread, and print its name."""
    if name is not None and len(threads) > 1:
        raise click.UsageError("--name is for one thread.")

    join_site()

    from audit.evals.cases import add_thread

    refused = False
    for thread in threads:
        try:
            click.echo(add_thread(thread, by=Actor.command(), correction=correction, name=name).name)
        except Refused as refusal:
            click.echo(f"{thread}: {refusal}", err=True)
            refused = True
    if refused:
        raise click.exceptions.Exit(1)


@case_command.command("list")
@click.option("--offered", "show_offered", is_flag=True, help="List the rejections and edits that could be cases.")
@on_site
def list_cases(show_offered: bool) -> None:
    """List the stored cases."""
    from audit.evals.cases import suggested_corrections
    from audit.models import EvalCase

    if show_offered:
        offers = suggested_corrections().order_by("closed_at").values_list("flow", "thread_id", "gate", "status")
        print_table([("FLOW", "THREAD", "GATE", "OUTCOME"), *offers])
    else:
        cases = EvalCase.objects.order_by("flow", "id").values_list("flow", "name", "thread_id")
        print_table([("FLOW", "NAME", "THREAD"), *((flow, name, thread or "") for flow, name, thread in cases)])


@case_command.command()
@click.argument("flow")
@on_site
def export(flow: str) -> None:
    """Print a flow's cases as JSON Lines. They hold their threads' content, and erasure cannot reach a file."""
    from audit.evals.cases import export_cases

    for line in export_cases(flow, by=Actor.command()):
        click.echo(line.encode())


@case_command.command("import")
@click.argument("flow")
@click.argument("file", type=click.File("rb"))
@on_site
def import_cases(flow: str, file: BinaryIO) -> None:
    """Store the cases of a JSON Lines file, in place of any with the same names."""
    from audit.evals.cases import add_cases, read_cases
    from workflow.runtime.registry import flow_named

    if not (cases := read_cases(file, flow_named(flow).name)):
        raise click.ClickException("The file has no cases.")
    for row in add_cases(flow, cases, by=Actor.command(), replace=True):
        click.echo(row.name)


@case_command.command()
@click.argument("flow")
@click.argument("name")
@on_site
def remove(flow: str, name: str) -> None:
    """Remove a stored case. Its results stay with their runs."""
    from audit.evals.cases import remove_case
    from audit.models import EvalCase

    if (row := EvalCase.objects.filter(flow=flow, name=name).first()) is None:
        raise click.ClickException(f"{flow} has no case called {name!r}.")
    remove_case(row, by=Actor.command())


@click.command("eval")
@click.argument("flow_name", metavar="FLOW")
@click.option("--file", type=click.File("rb"), help="Run the cases of this JSON Lines file, not the stored ones.")
@click.option("--case", "names", multiple=True, metavar="NAME", help="Run just this case. May be repeated.")
@click.option("--live", is_flag=True, help="Call the real models. Tool results still come from the cases.")
@click.option("--prompt", "prompts", multiple=True, metavar="NAME=FILE", help="With --live, try another template.")
@click.option("--checks", multiple=True, metavar="MODULE", help="A module or .py file of your checks and graders.")
@click.option("--repeat", type=click.IntRange(1, 1000), default=1, help="How many times to run each case.")
@click.option("--max-usd", default="1.00", metavar="USD", help="The most that live models and graders may cost.")
@click.option("--min-pass-rate", type=click.FloatRange(0, 1), default=1.0, help="Below this share, the run fails.")
@click.option("--label", default="", help="A short label for the run.")
@click.option("--junit", type=click.File("wb", lazy=False), help="Write JUnit XML to this file.")
@base.as_json
def eval_command(flow_name: str, junit: BinaryIO | None, min_pass_rate: float, as_json: bool, **options: Any) -> None:
    """Run a flow's eval cases. No effect is ever performed.

    Exits 1 if too few pass, if any could not be run or judged, or if there are none.
    """
    if options["prompts"] and not options["live"]:
        raise click.UsageError("--prompt needs --live: a new prompt has no recorded reply.")

    join_site()

    from audit.evals.reports import junit_of, junit_of_refusal

    try:
        run = _run(flow_name, **options)
    except (Refused, FlowError) as refusal:
        if junit:
            junit.write(junit_of_refusal(flow_name, str(refusal)))
        raise
    if junit:
        junit.write(junit_of(run))
    (_print_json if as_json else _describe)(run)
    if run.problem:
        raise click.ClickException(run.problem)
    if run.errors or not run.rate.share >= min_pass_rate:
        raise click.exceptions.Exit(1)


def _run(
    flow_name: str,
    *,
    file: BinaryIO | None,
    names: tuple[str, ...],
    live: bool,
    prompts: tuple[str, ...],
    checks: tuple[str, ...],
    repeat: int,
    max_usd: str,
    label: str,
) -> "EvalRun":
    from audit.evals.cases import cases_of, read_cases
    from audit.evals.checks import Judge
    from audit.evals.runner import run_cases
    from audit.evals.trials import SpendingCap
    from vidima.cli.progress import progress_bar
    from workflow.money import dollars, to_nanos
    from workflow.runtime.registry import flow_named

    try:
        cap = SpendingCap(to_nanos(dollars(max_usd.removeprefix("$"))))
    except ValueError as error:
        raise Refused(f"--max-usd: {error}.") from None
    flow = flow_named(flow_name)
    cases = read_cases(file, flow.name) if file else cases_of(flow.name)
    if unknown := set(names) - {case.name for case in cases}:
        raise Refused(f"There is no case called {min(unknown)!r}.")
    cases = [case for case in cases if case.name in names or not names]
    own_checks = [each for source in checks for each in _checks_in(source)]
    judge = Judge(flow, cap, live, {prompt.name: prompt for prompt in map(_prompt, prompts)}, own_checks)
    with progress_bar() as progress, redirect_stdout(sys.stderr):  # nodes and checks may print
        bar = progress.add_task("Evaluating", total=len(cases) * repeat)
        return run_cases(
            judge, cases, by=Actor.command(), label=label, repeats=repeat, on_result=lambda _: progress.advance(bar)
        )


def _checks_in(source: str) -> list["Check | Grader"]:
    from audit.evals.checks import Check, Grader
    from workflow.runtime.registry import import_source

    if found := [each for each in vars(import_source(source)).values() if isinstance(each, Check | Grader)]:
        return found
    raise Refused(f"{source} has no check or grader at its top level.")


def _prompt(option: str) -> "Prompt":
    from workflow.batches.readers.csv import decode
    from workflow.calls.model_call import Prompt

    name, _, path = option.partition("=")
    try:
        return Prompt(name, decode(Path(path).read_bytes()).replace("\r\n", "\n"), version=Path(path).name)
    except (OSError, UnicodeDecodeError) as error:
        raise Refused(f"--prompt takes a prompt's name, `=` and a UTF-8 file, and {option!r} gave: {error}") from None


def _describe(run: "EvalRun") -> None:
    from audit.evals.reports import by_case

    for report in by_case(run).values():
        rate, worst = report.rate, report.worst
        repeats = f"  {rate.passed} of {rate.total} ({rate.range})" if run.repeats > 1 else ""
        stop = f"  judged at {worst.stopped_at}, since its draft changed" if worst.stopped_at else ""
        click.echo(f"{worst.verdict:6}  {report.name}{repeats}{stop}")
        for finding in report.faults:
            click.echo(f"          {printable(finding)}")
    click.echo(
        f"\nRun {run.id}: {run.passed:,} passed, {run.failed:,} failed, {run.errors:,} with errors. "
        f"Pass rate {run.rate.percent} (95% interval {run.rate.range}). Spent ${run.spent_usd:f} of ${run.cap_usd:f}."
    )


def _print_json(run: "EvalRun") -> None:
    results = run.results.order_by("id").values("name", "repeat", "verdict", "status", "stopped_at", "path", "details")
    summary = {name: getattr(run, name) for name in ("id", "flow", "passed", "failed", "errors", "versions")}
    summary |= {"pass_rate": run.rate.share, "interval": run.rate.interval, "spent_usd": f"{run.spent_usd:f}"}
    rows: list[dict[str, Any]] = [dict(result) for result in results]
    for row in rows:
        row["findings"] = (row.pop("details") or {}).get("findings", [])
    click.echo(json.dumps(summary | {"results": rows}, indent=2))
