from pathlib import Path

import click


@click.command("verify")
@click.argument("bundle", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--key",
    "keys",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A PEM file of the public keys to trust. A bundle needs one. Repeat it for several.",
)
@click.option(
    "--checkpoint",
    "kept",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="An earlier checkpoint, or a folder of them, which the log must continue. Repeat it for several.",
)
def command(bundle: Path | None, keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    """Check an evidence bundle, or the whole database, and name the first thing wrong."""
    from audit.log.checkpoints import SUFFIX, checkpoint_files

    for folder in kept:
        if next(checkpoint_files([folder]), None) is None:
            raise click.UsageError(f"{folder} holds no {SUFFIX} file.")
    if bundle is None:
        _verify_database(keys, kept)
    elif keys:
        _verify_bundle(bundle, keys, kept)
    else:
        raise click.UsageError("A bundle cannot vouch for itself. Give --key, a file from `vidima key show`.")


def _verify_bundle(bundle: Path, keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    from audit.verifier.bundles import verify_bundle
    from vidima.cli.terminal import print_table
    from workflow.errors import Unverified
    from workflow.signing.keys import read_public_keys

    try:
        manifest, history, checkpoint, _, is_report_trusted = verify_bundle(bundle, read_public_keys(keys), kept=kept)
    except Unverified as fault:
        raise _failure(str(fault)) from None
    ledger = history.ledger
    content = "erased" if ledger.erasure else f"{len(history.blobs):,} blobs" if manifest["content"] else "left out"
    click.echo("The bundle verifies.")
    print_table(
        [
            ["Thread", history.chain],
            ["Flow", f"{ledger.started.data['flow']}, version {ledger.started.data['version']}"],
            ["Status", ledger.status],
            ["Events", f"{history.seq:,}"],
            ["Signatures", f"{history.signatures:,}"],
            ["Content", content],
            ["Log", f"{checkpoint.origin}, at size {checkpoint.size:,}"],
            ["Exported", f"{manifest['at']}, by {manifest['actor_name']}"],
        ],
        indent="  ",
    )
    if not is_report_trusted:
        click.echo(
            "Release 0.1 exported it, with a key that is now retired. The log vouches for its events and content, "
            "but not for report.html or the line Exported. Export the thread again for those."
        )


def _verify_database(keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    from vidima.cli.site import join_site

    join_site()

    from django.db import DatabaseError

    from audit.integrity.runs import counted, verify_now
    from vidima.cli.terminal import print_table
    from workflow.rules.actors import Actor
    from workflow.signing.keys import read_public_keys

    result = verify_now(Actor.command(), kept=kept, keys=read_public_keys(keys) or None)
    try:
        result.save()
    except DatabaseError:
        click.echo("The result could not be saved for the page. Is this connection read-only?", err=True)
    if result.fault:
        raise _failure(result.fault)
    click.echo("The database verifies.")
    print_table([[label, f"{count:,}"] for label, count in counted(result.counts)], indent="  ")
    if not result.counts.get("checkpoints"):
        click.echo("Without --checkpoint, a rollback to an earlier state would not show.", err=True)


def _failure(fault: str) -> click.ClickException:
    from vidima.cli.terminal import printable

    return click.ClickException(f"Verification failed: {printable(fault, width=1_000)}.")
