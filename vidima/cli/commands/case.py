from typing import BinaryIO

import click

from vidima.cli.joining import on_site


@click.group("case")
def command() -> None:
    """Keep the cases that `vidima eval` runs."""


@command.command()
@click.argument("threads", metavar="THREAD...", nargs=-1, required=True)
@click.option("--name", help="For one thread. By default a case is named after its thread's id.")
@click.option("--correction", is_flag=True, help="Expect a better draft than the one that was rejected or edited.")
def add(threads: tuple[str, ...], name: str | None, correction: bool) -> None:
    """Make a case of each thread, and print its name."""
    if name is not None and len(threads) > 1:
        raise click.UsageError("--name is for one thread.")
    from vidima.cli.site import join_site

    join_site()

    from audit.evals.library import add_thread
    from workflow.errors import Refused
    from workflow.rules.actors import Actor

    refused = False
    for thread in threads:
        try:
            click.echo(add_thread(thread, by=Actor.command(), correction=correction, name=name).name)
        except Refused as refusal:
            click.echo(f"{thread}: {refusal}", err=True)
            refused = True
    if refused:
        raise click.exceptions.Exit(1)


@command.command("list")
@click.option("--offered", "show_offered", is_flag=True, help="List the rejections and edits that could be cases.")
@on_site
def list_cases(show_offered: bool) -> None:
    """List the stored cases."""
    from audit.evals.library import offered
    from audit.models import EvalCase
    from vidima.cli.terminal import print_table

    if show_offered:
        offers = offered().order_by("closed_at").values_list("flow", "thread_id", "gate", "status")
        print_table([("FLOW", "THREAD", "GATE", "OUTCOME"), *offers])
    else:
        cases = EvalCase.objects.order_by("flow", "id").values_list("flow", "name", "thread_id")
        print_table([("FLOW", "NAME", "THREAD"), *((flow, name, thread or "") for flow, name, thread in cases)])


@command.command()
@click.argument("flow")
@on_site
def export(flow: str) -> None:
    """Print a flow's cases as JSON Lines. They hold their threads' content, and erasure cannot reach a file."""
    from audit.evals.library import export_cases
    from workflow.rules.actors import Actor

    for line in export_cases(flow, by=Actor.command()):
        click.echo(line.encode())


@command.command("import")
@click.argument("flow")
@click.argument("file", type=click.File("rb"))
@on_site
def import_cases(flow: str, file: BinaryIO) -> None:
    """Store the cases of a JSON Lines file, in place of any with the same names."""
    from audit.evals.case_files import read_cases
    from audit.evals.library import add_cases
    from workflow.definition.loading import flow_named
    from workflow.rules.actors import Actor

    if not (cases := read_cases(file, flow_named(flow).name)):
        raise click.ClickException("The file has no cases.")
    for row in add_cases(flow, cases, by=Actor.command(), replace=True):
        click.echo(row.name)


@command.command()
@click.argument("flow")
@click.argument("name")
@on_site
def remove(flow: str, name: str) -> None:
    """Remove a stored case. Its results stay with their runs."""
    from audit.evals.library import remove_case
    from audit.models import EvalCase
    from workflow.rules.actors import Actor

    if (row := EvalCase.objects.filter(flow=flow, name=name).first()) is None:
        raise click.ClickException(f"{flow} has no case called {name!r}.")
    remove_case(row, by=Actor.command())
