from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

if TYPE_CHECKING:
    from workflow.batches.checking import CheckedFile
    from workflow.batches.readers.table import Conventions
    from workflow.definition.flow import Flow


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in each for each in given):
        raise click.BadParameter("write it as INPUT=HEADING")
    return dict(each.split("=", 1) for each in given)


@click.command("start")
@click.argument("flow_name", metavar="FLOW")
@click.option("--input", "values", metavar="JSON", help="The inputs of one thread, as a JSON object.")
@click.option(
    "--file",
    type=click.File("rb"),
    help="CSV, TSV, xlsx or JSON Lines, with a column for each input; - is standard input.",
)
@click.option("--key", help="With the same key and inputs again, the same threads come back and none starts twice.")
@click.option("--wait", is_flag=True, help="Return once none of the threads is running.")
@click.option("--encoding", default="utf-8", help="The text encoding of a file with no byte-order mark.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The file's decimal mark, if it is in doubt.")
@click.option(
    "--dates",
    type=click.Choice(["day-first", "month-first", "year-first"]),
    help="The order in dates such as 03/04/26.",
)
@click.option("--sheet", help="The workbook's sheet, if several have the columns.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    callback=_pairs,
    metavar="INPUT=HEADING",
    help="Take an input from a column of another name.",
)
@click.option("--skip-bad-rows", is_flag=True, help="Start the good rows of a file that has bad ones.")
@click.option(
    "--repeats",
    type=click.Choice(["skip", "start"]),
    help="Skip the rows that an earlier batch has started, or start them again.",
)
def command(
    flow_name: str,
    values: str | None,
    file: BinaryIO | None,
    key: str | None,
    wait: bool,
    skip_bad_rows: bool,
    repeats: str | None,
    **conventions: Any,
) -> None:
    """Start threads, and print their ids.

    A file starts one thread for each row, or none if any row is bad or was started before.
    """
    if (values is None) == (file is None):
        raise click.UsageError("Give either --input or --file.")
    if key == "":
        raise click.UsageError("--key is empty.")

    from vidima.cli.site import join_site

    join_site()

    from vidima.cli.waiting import wait_for
    from workflow.batches.readers.table import Conventions
    from workflow.definition.loading import flow_named

    flow = flow_named(flow_name)
    if file:
        ids = _start_file(flow, file, key, Conventions(**conventions), skip_bad_rows=skip_bad_rows, repeats=repeats)
    else:
        ids = _start_one(flow, values or "", key)
    if wait:
        click.echo(", ".join(f"{count:,} {status}" for status, count in wait_for(ids).most_common()), err=True)


def _start_one(flow: "Flow[Any]", text: str, key: str | None) -> list[str]:
    from workflow.definition.stored_json import read_json
    from workflow.engine.starting import start_thread
    from workflow.rules.actors import Actor

    try:
        values = read_json(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="--input") from error
    if not isinstance(values, dict):
        raise click.BadParameter('it must be a JSON object, such as {"text": "Hello"}', param_hint="--input")
    id = str(start_thread(flow, values, by=Actor.command(), key=key).id)
    click.echo(id)
    return [id]


def _start_file(
    flow: "Flow[Any]",
    file: BinaryIO,
    key: str | None,
    conventions: "Conventions",
    *,
    skip_bad_rows: bool,
    repeats: str | None,
) -> list[str]:
    from vidima.cli.terminal import printable
    from vidima.cli.waiting import progress_bar
    from workflow.batches.checking import check_file
    from workflow.batches.readers.files import read_within_limit
    from workflow.batches.starting import record_batch, start_all, starts_of, thread_ids
    from workflow.errors import Refused
    from workflow.models.batch import RepeatChoice, RowState
    from workflow.rules.actors import Actor

    try:
        checked = check_file(flow, read_within_limit(file), conventions)
        checked.refuse_if_bad(skip_bad_rows=skip_bad_rows)
        starts = starts_of(flow, checked, key, RepeatChoice(repeats) if repeats else None)
    except Refused as refusal:  # it may quote the file
        raise Refused("\n  ".join(map(printable, str(refusal).split("\n")))) from refusal
    for note in _notes(checked, flow.name):
        click.echo(printable(note), err=True)
    name = Path(str(getattr(file, "name", "<stdin>"))).name.replace("<stdin>", "standard input")
    batch = record_batch(flow, checked, starts, name=name, by=Actor.command())
    click.echo(f"Batch {batch.id}", err=True)
    try:
        with progress_bar() as progress:
            bar = progress.add_task("Starting", total=len(starts.rows), completed=len(thread_ids(batch)))
            for count in start_all(batch, flow, starts):
                progress.advance(bar, count)
    finally:
        # After the bar, which they would tear on a terminal; and even when interrupted, since those threads run.
        ids = list(map(str, thread_ids(batch)))
        click.echo("".join(f"{id}\n" for id in ids), nl=False)
    if repeated := batch.rows.filter(state=RowState.REPEATED).count():
        click.echo(f"Rows skipped because an earlier batch started them: {repeated:,}", err=True)
    if (missing := len(starts.rows) - len(ids)) > 0:
        raise Refused(f"{missing:,} rows have no thread. `vidima batch results {batch.id}` says why.")
    return ids


def _notes(checked: "CheckedFile", flow_name: str) -> Iterator[str]:
    table = checked.table
    if table.sheet:
        yield f"Read the sheet {table.sheet}."
    if table.header.line > 1:
        yield f"The header is on line {table.header.line}. What is above it is ignored."
    if table.ignored_columns:
        yield f"Ignored the columns that are not inputs of {flow_name}: {', '.join(table.ignored_columns)}"
    yield from table.notes()
    if checked.problems:
        yield f"Bad rows skipped: {len(checked.bad_lines):,}"
        yield from checked.listed_problems()
