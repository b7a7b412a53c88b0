import socket

import click

from vidima.cli import options
from vidima.cli.joining import once_database_answers


@click.command("web")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Name the site in ALLOWED_HOSTS too.")
@options.port
@click.option("--threads", type=click.IntRange(1), default=8, help="How many requests are served at once.")
@click.option(
    "--proxy",
    envvar="VIDIMA_PROXY",
    help="The address of the TLS proxy, whose X-Forwarded-For and -Proto are believed; * for any. "
    "In production the default is 127.0.0.1.",
)
@click.option("--socket", "inherited", type=int, hidden=True, help="A socket that the supervisor has bound.")
@once_database_answers
def command(host: str, port: int, threads: int, proxy: str | None, inherited: int | None) -> None:
    """Serve the site, and nothing else."""
    from vidima.processes import web
    from workflow.config import config

    if inherited is None:
        listener = web.bind(port, host)
        click.echo(f"Serving on {host}, port {listener.getsockname()[1]}")
    else:
        listener = socket.socket(fileno=inherited)
    web.serve(listener, threads=threads, proxy=proxy or (web.LOOPBACK if config().production else None))
