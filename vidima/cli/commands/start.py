import json
from typing import TYPE_CHECKING, Any, BinaryIO

import click

if TYPE_CHECKING:
    from workflow.batches.cells import Conventions
    from workflow.definition.flow import Flow


@click.command("start")
@click.argument("flow_name", metavar="FLOW")
@click.option("--input", "values", metavar="JSON", help="The inputs of one thread, as a JSON object.")
@click.option("--file", type=click.File("rb"), help="A CSV file with a column for each input; - is standard input.")
@click.option("--key", help="With the same key again, the same threads come back and none starts twice.")
@click.option("--wait", is_flag=True, help="Return once none of the threads is running.")
@click.option("--encoding", default="utf-8", help="The file's text encoding.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The file's decimal mark, if it is in doubt.")
@click.option("--dates", type=click.Choice(["day-first", "month-first"]), help="The order in dates such as 03/04/2026.")
def command(
    flow_name: str, values: str | None, file: BinaryIO | None, key: str | None, wait: bool, **conventions: Any
) -> None:
    """Start threads, and print their ids.

    A file starts one thread for each row, or none if any row is bad.
    """
    if (values is None) == (file is None):
        raise click.UsageError("Give either --input or --file.")
    if key == "":
        raise click.UsageError("--key is empty.")

    from vidima.cli.site import join_site

    join_site()

    from vidima.cli.waiting import wait_for
    from workflow.batches.cells import Conventions
    from workflow.definition.loading import flow_named

    flow = flow_named(flow_name)
    ids = _start_file(flow, file, key, Conventions(**conventions)) if file else _start_one(flow, values or "", key)
    if wait:
        click.echo(", ".join(f"{count:,} {status}" for status, count in wait_for(ids).most_common()), err=True)


def _start_one(flow: "Flow[Any]", text: str, key: str | None) -> list[str]:
    from workflow.engine.starting import start_thread
    from workflow.rules.actors import Actor

    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="--input") from error
    if not isinstance(values, dict):
        raise click.BadParameter('it must be a JSON object, such as {"text": "Hello"}', param_hint="--input")
    id = str(start_thread(flow, values, by=Actor.command(), key=key).id)
    click.echo(id)
    return [id]


def _start_file(flow: "Flow[Any]", file: BinaryIO, key: str | None, conventions: "Conventions") -> list[str]:
    from vidima.cli.terminal import printable
    from vidima.cli.waiting import progress_bar
    from workflow.batches.checking import check_file
    from workflow.batches.starting import start_rows
    from workflow.rules.actors import Actor

    checked = check_file(flow, file, conventions)
    checked.refuse_if_bad()
    if checked.table.header_line > 1:
        click.echo(f"The header is on line {checked.table.header_line}. What is above it is ignored.", err=True)
    if ignored := printable(", ".join(checked.table.ignored_columns)):
        click.echo(f"Ignored the columns that are not inputs of {flow.name}: {ignored}", err=True)
    ids = []
    try:
        with progress_bar() as progress:
            started = start_rows(flow, checked.rows, by=Actor.command(), key=key)
            for id in progress.track(started, len(checked.rows), description="Starting"):
                ids.append(id)
    finally:
        # After the bar, which they would tear on a terminal; and even when interrupted, since those threads run.
        click.echo("".join(f"{id}\n" for id in ids), nl=False)
    return ids
