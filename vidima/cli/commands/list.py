import click

from vidima.cli import options
from vidima.cli.joining import on_site
from workflow.rules.words import Status


@click.command("list")
@click.option("--flow", help="Only threads of this flow.")
@click.option("--status", type=click.Choice([status.value for status in Status]), help="Only threads in this status.")
@click.option("--limit", type=click.IntRange(1), help="Only this many.")
@options.as_json
@on_site
def command(flow: str | None, status: str | None, limit: int | None, as_json: bool) -> None:
    """List threads, newest first."""
    from vidima.cli.terminal import dollars, print_json_array, print_table, printable
    from workflow.engine.summaries import summaries
    from workflow.models import Thread

    filters = {name: value for name, value in [("flow", flow), ("status", status)] if value}
    threads = summaries(Thread.objects.filter(**filters).order_by("-created_at", "-id")[:limit])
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
        click.echo("No thread matches." if filters else "No threads yet. Start one with `vidima start`.", err=True)
