import click

from vidima.cli.joining import on_site


@click.command("erase")
@click.argument("thread")
@click.option("--reason", required=True, help="It stays on the record, so leave personal data out of it.")
@click.option("--dry-run", is_flag=True, help="Say what would be erased, and change nothing.")
@on_site
def command(thread: str, reason: str, dry_run: bool) -> None:
    """Erase the content of a thread that has ended, for good. Its history still verifies."""
    from audit.retention.erasing import content_of, erase_thread, why_not_erasable
    from audit.retention.scrubbing import STILL_IN_FILES, scrub
    from audit.signed_events import Signer
    from audit.threads import living_thread

    found = living_thread(thread)
    if dry_run:
        if refusal := why_not_erasable(found):
            raise click.ClickException(refusal)
        click.echo(f"Would erase {content_of(found.id)} of thread {found.id}.")
        return
    click.echo(f"Erased {erase_thread(found.id, Signer.command(), reason=reason)} of thread {found.id}.")
    if not scrub():
        click.echo(STILL_IN_FILES, err=True)
