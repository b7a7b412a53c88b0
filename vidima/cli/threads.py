"""Commands that start, show and control threads."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from vidima.cli import base
from vidima.cli.base import dollars, join_site, on_site, print_json_array, print_table, printable
from workflow.errors import Refused
from workflow.machine.enums import PRIORITY_NAMES, Actor, Priority, Status

if TYPE_CHECKING:
    from workflow.batches.readers.table import Conventions
    from workflow.batches.rows import CheckedFile
    from workflow.runtime.flow import Flow


@click.command("budget")
@click.argument("thread")
@click.option("--usd", metavar="DOLLARS", help="The new total, in US dollars.")
@click.option("--tokens", type=int, help="The new total of input and output tokens.")
@click.option("--tool-calls", type=int, help="The new total of tool calls.")
@click.option("--reason", required=True, help="The reason, which is signed for the audit record.")
def budget_command(thread: str, usd: str | None, tokens: int | None, tool_calls: int | None, reason: str) -> None:
    """Raise a thread's budget, and print its status.

    A thread that was stopped by its budget continues.
    """
    if (usd, tokens, tool_calls) == (None, None, None):
        raise click.UsageError("Give --usd, --tokens or --tool-calls.")

    join_site()

    from workflow.actions import raise_budget
    from workflow.definition.values import Budget
    from workflow.serializers import get_thread

    try:
        budget = Budget(usd=usd, tokens=tokens, tool_calls=tool_calls)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    raise_budget(thread, budget, by=Actor.command(), authenticated="command", reason=reason)
    click.echo(get_thread(thread).status)


@click.command("cancel")
@click.argument("thread")
@click.option("--reason", required=True, help="The reason, for the audit record.")
@on_site
def cancel_command(thread: str, reason: str) -> None:
    """Cancel a thread, and print its status.

    Nothing new starts. The thread ends once the outcome of each effect that it began is known.
    """
    from workflow.actions import cancel_thread
    from workflow.serializers import get_thread

    cancel_thread(thread, by=Actor.command(), reason=reason)
    click.echo(get_thread(thread).status)


@click.command("list")
@click.option("--flow", help="Only threads of this flow.")
@click.option("--status", type=click.Choice([status.value for status in Status]), help="Only threads in this status.")
@click.option("--search", metavar="WORDS", help="Only threads that have all these words, or this short id.")
@click.option("--limit", type=click.IntRange(1, 2**31 - 1), help="Only this many.")
@base.as_json
@on_site
def list_command(flow: str | None, status: str | None, search: str | None, limit: int | None, as_json: bool) -> None:
    """List threads, newest first."""
    from workflow.models import Thread
    from workflow.serializers import summaries

    filters = {name: value for name, value in [("flow", flow), ("status", status)] if value}
    found = Thread.objects.filter(**filters).order_by("-created_at", "-id")
    if search is not None:
        from audit.search.index import catch_up
        from audit.search.query import matching, record_search

        catch_up()
        found = matching(found, search)
        record_search(Actor.command(), found[:limit])
    threads = summaries(found[:limit])
    if as_json:
        print_json_array(threads)
        return
    rows = [
        [
            each["id"],
            each["flow"],
            each["status"],
            each["outcome"] or "-",
            dollars(each["cost"]["usd"]),
            printable(each["reason"], width=60),
        ]
        for each in threads
    ]
    if rows:
        print_table([["THREAD", "FLOW", "STATUS", "OUTCOME", "COST", "REASON"], *rows])
    else:
        is_filtered = filters or search is not None
        click.echo("No thread matches." if is_filtered else "No threads yet. Start one with `vidima start`.", err=True)


@click.command("pause")
@click.argument("flow")
@click.option("--reason", required=True, help="The reason, for the audit record.")
@on_site
def pause_command(flow: str, reason: str) -> None:
    """Pause every thread of a flow.

    Steps that are running finish, and no other starts. Threads can still be started, and requests decided.
    """
    from workflow.actions import pause_flow

    pause_flow(flow, by=Actor.command(), reason=reason)
    click.echo(f"{flow} is paused.")


@click.command("resume")
@click.argument("flow")
@click.option("--reason", required=True, help="The reason, for the audit record.")
@on_site
def resume_command(flow: str, reason: str) -> None:
    """Resume a paused flow.

    Its threads continue where they stopped.
    """
    from workflow.actions import resume_flow

    resume_flow(flow, by=Actor.command(), reason=reason)
    click.echo(f"{flow} is resumed.")


@click.command("retry")
@click.argument("thread")
@click.option("--reason", required=True, help="The reason, for the audit record.")
@on_site
def retry_command(thread: str, reason: str) -> None:
    """Retry a failed thread, and print its status.

    It continues from the node that failed. Steps that completed do not run again.
    """
    from workflow.actions import retry_thread
    from workflow.serializers import get_thread

    retry_thread(thread, by=Actor.command(), reason=reason)
    click.echo(get_thread(thread).status)


@click.command("send")
@click.argument("thread")
@click.argument("wait")
@click.option("--value", "text", metavar="JSON", required=True, help="""Such as 12, '"text"' or '{"paid": true}'.""")
@click.option("--key", help="An idempotency key: a repeat sends nothing, and another value is refused.")
def send_command(thread: str, wait: str, text: str, key: str | None) -> None:
    """Send a value to a thread's wait node.

    A value that comes before the thread waits is kept for it.
    """
    from workflow.definition.stored_json import read_json

    if key == "":
        raise click.UsageError("--key is empty.")
    try:
        value = read_json(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}. Text needs double quotes.", param_hint="--value") from error
    join_site()

    from workflow.actions import send_value

    is_new = send_value(thread, wait, value, by=Actor.command(), key=key)
    click.echo("Sent." if is_new else "This key has already brought this value, so nothing was sent.", err=True)


@click.command("show")
@click.argument("thread")
@base.as_json
@on_site
def show_command(thread: str, as_json: bool) -> None:
    """Show a thread's status, state and steps."""
    from workflow.serializers import details, get_thread

    shown = details(get_thread(thread))
    if as_json:
        click.echo(json.dumps(shown, indent=2))
    else:
        _describe(shown)


def _describe(thread: dict[str, Any]) -> None:

    print_table(
        [
            ["Thread", thread["id"]],
            ["Flow", f"{thread['flow']}, version {thread['version']}"],
            ["Status", f"{thread['status']} ({thread['outcome']})" if thread["outcome"] else thread["status"]],
            ["Reason", thread["reason"]],
            ["Path", " > ".join(thread["branch_path"])],
            ["Cost", dollars(thread["cost"]["usd"])],
            *([["With children", dollars(thread["total_cost"]["usd"])]] if thread["children"] else []),
            *([["Parent", thread["parent"]]] if thread["parent"] else []),
            *(["Child", child] for child in thread["children"]),
        ]
    )
    click.echo("\nState (in full with --json)")
    state = {name: json.dumps(value, ensure_ascii=False) for name, value in thread["state"].items()}
    print_table([[name, printable(text, width=100)] for name, text in state.items()], indent="  ")
    if thread["unread"]:
        click.echo("\nUnread (sent, and taken by no wait)")
        unread = [
            [
                each["wait"],
                each["sent_at"],
                each["sent_by"],
                printable(json.dumps(each["value"], ensure_ascii=False), width=100),
            ]
            for each in thread["unread"]
        ]
        print_table([["WAIT", "SENT", "BY", "VALUE"], *unread], indent="  ")
    click.echo("\nSteps")
    steps = [
        [*(step[name] for name in ("node", "visit", "attempt", "status")), dollars(step["cost"]["usd"]), step["reason"]]
        for step in thread["steps"]
    ]
    print_table([["NODE", "VISIT", "ATTEMPT", "STATUS", "COST", "REASON"], *steps], indent="  ")


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in each for each in given):
        raise click.BadParameter("write it as INPUT=HEADING")
    return dict(each.split("=", 1) for each in given)


@click.command("start")
@click.argument("flow_name", metavar="FLOW")
@click.option("--input", "values", metavar="JSON", help="The inputs of one thread, as a JSON object.")
@click.option("--attach", multiple=True, metavar="INPUT=PATH", help="A file, as an input of one thread.")
@click.option(
    "--file",
    type=click.File("rb"),
    help="CSV, TSV, xlsx or JSON Lines, with a column for each input; - is standard input.",
)
@click.option("--key", help="An idempotency key: a repeat prints the same ids and starts nothing.")
@click.option("--wait", is_flag=True, help="Return once none of the threads is running.")
@click.option("--encoding", default="utf-8", help="The text encoding of a file with no byte-order mark.")
@click.option("--decimal", type=click.Choice(["point", "comma"]), help="The file's decimal mark, if it is ambiguous.")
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
@click.option("--priority", type=click.Choice(PRIORITY_NAMES), help="The default is normal. A file's threads are low.")
@click.option("--skip-bad-rows", is_flag=True, help="Start the good rows of a file that has bad ones.")
@click.option(
    "--repeats",
    type=click.Choice(["skip", "start"]),
    help="Skip the rows that an earlier batch has started, or start them again.",
)
def start_command(
    flow_name: str,
    values: str | None,
    attach: tuple[str, ...],
    file: BinaryIO | None,
    key: str | None,
    priority: str | None,
    wait: bool,
    skip_bad_rows: bool,
    repeats: str | None,
    **conventions: Any,
) -> None:
    """Start threads, and print their ids.

    A file starts one thread for each row, or none if any row is bad or was started before.
    """
    if (values is None and not attach) == (file is None):
        raise click.UsageError("Give either --input or --file. --attach goes with --input, or in its place.")
    if key == "":
        raise click.UsageError("--key is empty.")
    if file and priority not in (None, "low"):
        raise click.UsageError("The threads of a file have low priority. --priority is for --input.")

    join_site()

    from vidima.cli.progress import wait_for
    from workflow.batches.readers.table import Conventions
    from workflow.runtime.registry import flow_named

    flow = flow_named(flow_name)
    if file:
        ids = _start_file(flow, file, key, Conventions(**conventions), skip_bad_rows=skip_bad_rows, repeats=repeats)
    else:
        ids = _start_one(flow, "{}" if values is None else values, attach, key, Priority.named(priority or "normal"))
    if wait:
        click.echo(", ".join(f"{count:,} {status}" for status, count in wait_for(ids).most_common()), err=True)


def _start_one(flow: "Flow[Any]", text: str, attach: tuple[str, ...], key: str | None, priority: Priority) -> list[str]:
    from workflow.actions import start_thread
    from workflow.definition.stored_json import read_json

    try:
        values = read_json(text.encode(errors="surrogateescape"))
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="--input") from error
    if not isinstance(values, dict):
        raise click.BadParameter('it must be a JSON object, such as {"text": "Hello"}', param_hint="--input")
    _attach(values, attach)
    id = str(start_thread(flow, values, by=Actor.command(), key=key, priority=priority).id)
    click.echo(id)
    return [id]


def _attach(values: dict[str, Any], given: tuple[str, ...]) -> None:
    from workflow.definition.attachments import Attachment, attach

    for place, _, path in (each.partition("=") for each in given):
        if not path:
            raise click.BadParameter("write it as INPUT=PATH", param_hint="--attach")
        try:
            # Path.expanduser would raise for a name such as ~$draft.docx.
            attach(values, place, Attachment.from_file(Path(os.path.expanduser(path))))  # noqa: PTH111
        except (OSError, ValueError) as error:
            problem = getattr(error, "strerror", None) or error
            raise click.BadParameter(printable(f"{place}={path}: {problem}"), param_hint="--attach") from error


def _start_file(
    flow: "Flow[Any]",
    file: BinaryIO,
    key: str | None,
    conventions: "Conventions",
    *,
    skip_bad_rows: bool,
    repeats: str | None,
) -> list[str]:
    from vidima.cli.progress import progress_bar
    from workflow.batches.actions import record_batch, start_all, starts_of, thread_ids
    from workflow.batches.rows import check_file, read_within_limit
    from workflow.models.operations import RepeatChoice, RowState

    try:
        checked = check_file(flow, read_within_limit(file), conventions)
        checked.refuse_if_bad(skip_bad_rows=skip_bad_rows)
        starts = starts_of(flow, checked, key, RepeatChoice(repeats) if repeats else None)
    except Refused as refusal:  # its text can quote the file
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
        # Printed after the bar has closed, and also after Ctrl-C, since the threads that were started keep running.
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
