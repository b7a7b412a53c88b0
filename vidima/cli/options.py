"""Options that several commands share."""

import sys

import click

port = click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes any free port.")
workers = click.option(
    "--workers", "--concurrency", type=click.IntRange(1), default=4, help="How many steps can run at once."
)
pool = click.option(
    "--pool",
    type=click.Choice(["prefork", "threads"]),
    default="threads" if sys.platform == "darwin" else "prefork",  # macOS's own libraries do not survive a fork
    help="Processes can be stopped in the middle of a node. Threads suit many slow calls.",
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
