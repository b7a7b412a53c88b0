from pathlib import Path

import click

from vidima.cli.joining import on_site


@click.command("export")
@click.argument("thread")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The zip file to write.")
@click.option("--content/--no-content", default=True, help="Without content, the bundle holds metadata alone.")
@click.option(
    "--checkpoint",
    "kept",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A checkpoint that the bundle's reader has. The bundle then proves that the log continues it.",
)
@on_site
def command(thread: str, out: Path, content: bool, kept: tuple[Path, ...]) -> None:
    """Write a thread's evidence bundle: events, content, signed decisions, proofs and a report."""
    from audit.bundles.exporting import export_bundle
    from audit.signed_events import Signer

    export_bundle(thread, out, Signer.command(), content=content, kept=kept)
    click.echo(out)
