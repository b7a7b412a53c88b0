import json
from typing import Any

import click

from vidima.cli import options
from vidima.cli.joining import on_site


@click.command("show")
@click.argument("thread")
@options.as_json
@on_site
def command(thread: str, as_json: bool) -> None:
    """Show a thread's status, state and steps."""
    from workflow.engine.summaries import details, get_thread

    shown = details(get_thread(thread))
    if as_json:
        click.echo(json.dumps(shown, indent=2))
    else:
        _describe(shown)


def _describe(thread: dict[str, Any]) -> None:
    from vidima.cli.terminal import dollars, print_table, printable

    print_table(
        [
            ["Thread", thread["id"]],
            ["Flow", f"{thread['flow']}, version {thread['version']}"],
            ["Status", f"{thread['status']} ({thread['outcome']})" if thread["outcome"] else thread["status"]],
            ["Reason", thread["reason"]],
            ["Path", " > ".join(thread["branch_path"])],
            ["Cost", dollars(thread["cost"]["usd"])],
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
