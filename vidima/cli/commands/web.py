import socket

import click

from vidima.cli import options


@click.command("web")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Name the site in ALLOWED_HOSTS too.")
@options.port
@click.option("--threads", type=click.IntRange(1), default=8, help="How many requests are served at once.")
@click.option("--socket", "inherited", type=int, hidden=True, help="A socket that the supervisor has bound.")
def command(host: str, port: int, threads: int, inherited: int | None) -> None:
    """Serve the site, and nothing else."""
    from vidima.cli.site import join_site
    from vidima.processes import web

    join_site()
    if inherited is None:
        listener = web.bind(port, host)
        click.echo(f"Serving on {host}, port {listener.getsockname()[1]}")
    else:
        listener = socket.socket(fileno=inherited)
    web.serve(listener, threads=threads)
