"""Commands for the audit record: verification, bundles, keys, holds, retention and erasure."""

from pathlib import Path
from typing import Any

import click

from vidima.cli.base import join_site, on_existing_site, on_site, print_table, printable, require_database
from workflow.errors import Unverified
from workflow.machine.enums import Actor

FOREVER = "forever"


@click.command("checkpoint")
@on_existing_site
def checkpoint_command() -> None:
    """Seal the log and print its signed checkpoint.

    Keep it on another machine, for `vidima verify --checkpoint`. It is also sent to VIDIMA_CHECKPOINTS,
    if that is set.
    """
    from audit.log.sealer import current_checkpoint, publish

    try:
        click.echo(current_checkpoint().encode(), nl=False)
        publish()
    except Unverified as fault:
        raise click.ClickException(f"The log cannot be sealed: {fault}. Run `vidima verify`.") from None


@click.command("erase")
@click.argument("thread", required=False)
@click.option("--search", metavar="WORDS", help="Erase every thread that has all these words, instead of one.")
@click.option("--reason", required=True, help="It is never erased, so leave personal data out of it.")
@click.option("--dry-run", is_flag=True, help="Say what would be erased, and change nothing.")
@click.option("--yes", is_flag=True, help="With --search: do not ask after listing the threads.")
@on_existing_site
def erase_command(thread: str | None, search: str | None, reason: str, dry_run: bool, yes: bool) -> None:
    """Permanently erase the content of a thread that has ended.

    Its history still verifies.
    """
    if thread is not None and search is None:
        _erase_thread(thread, reason, dry_run=dry_run)
    elif search is not None and thread is None:
        _erase_found(search, reason, dry_run=dry_run, ask=not yes)
    else:
        raise click.UsageError("Give either a thread or --search.")


def _erase_found(search: str, reason: str, *, dry_run: bool, ask: bool) -> None:
    from audit.customers import erase_found, plan_erasure
    from audit.events import Signer
    from audit.scrub import STILL_IN_FILES, scrub
    from audit.search.query import excerpts, record_search
    from workflow.text import count_of

    plan = plan_erasure(search)
    record_search(Actor.command(), [*plan.threads, *plan.kept])
    places = excerpts(plan.threads, search)
    print_table(["erase", each.id, each.flow, " ".join(places.get(each.id, ()))] for each in plan.threads)
    print_table(["keep ", each.id, each.flow, why] for each, why in plan.kept.items())
    if plan.more:
        click.echo(f"{plan.more:,} more match. Repeat the command for those.", err=True)
    if not plan.erasable:
        click.echo("There is no thread to erase.", err=True)
    elif not dry_run:
        threads = count_of(len(plan.threads), "thread")
        if ask:
            click.confirm(f"Erase {threads} permanently?", abort=True, err=True)
        erase_found(search, Signer.command(), reason=reason, seen=plan.digest)
        click.echo(f"Erased {threads}.")
        if not scrub():
            click.echo(STILL_IN_FILES, err=True)
    if not dry_run and (left := len(plan.kept) + plan.more):
        raise click.ClickException(f"{count_of(left, 'thread')} could not be erased yet.")


def _erase_thread(thread: str, reason: str, *, dry_run: bool) -> None:
    from audit.events import Signer
    from audit.retention import erase_thread, erasure_refusal, threads_to_erase, unerased_forks, unexpired_thread
    from audit.scrub import STILL_IN_FILES, scrub
    from workflow.store.blobs import content_of
    from workflow.store.call_tree import descendants

    found = unexpired_thread(thread)
    if forks := unerased_forks(found):
        click.echo(f"Its forks hold copies, and are included: {', '.join(str(fork.id) for fork in forks)}", err=True)
    if dry_run:
        if refusal := erasure_refusal(found):
            raise click.ClickException(refusal)
        for each in threads_to_erase(found):
            click.echo(f"Would erase {content_of(each.id)} of thread {each.id}.")
        return
    below = " and the threads that it called" if descendants(found.id).exists() else ""
    click.echo(f"Erased {erase_thread(found.id, Signer.command(), reason=reason)} of thread {found.id}{below}.")
    if not scrub():
        click.echo(STILL_IN_FILES, err=True)


@click.command("export")
@click.argument("thread")
@click.option("--out", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The zip file to write.")
@click.option("--content/--no-content", default=True, help="Without content, the bundle holds only metadata.")
@click.option(
    "--checkpoint",
    "kept",
    multiple=True,
    type=click.Path(exists=True, path_type=Path),
    help="A checkpoint that the bundle's reader has. The bundle then proves that the log continues it.",
)
@on_site
def export_command(thread: str, out: Path, content: bool, kept: tuple[Path, ...]) -> None:
    """Write a thread's evidence bundle.

    It holds the events, content, signed decisions, proofs and a report.
    """
    from audit.bundles import export_bundle
    from audit.events import Signer

    _refuse_empty_folders(kept)
    export_bundle(thread, out, Signer.command(), content=content, kept=kept)
    click.echo(out)


@click.group("hold")
def hold_command() -> None:
    """Manage legal holds.

    A thread on hold cannot be erased, and does not expire.
    """


@hold_command.command()
@click.argument("thread")
@click.option("--reason", required=True)
@on_site
def place(thread: str, reason: str) -> None:
    """Put a thread on hold."""
    from audit.events import Signer
    from audit.retention import place_hold

    place_hold(thread, Signer.command(), reason=reason)
    click.echo(f"Thread {thread} is on hold.")


@hold_command.command()
@click.argument("thread")
@click.option("--reason", required=True)
@on_site
def release(thread: str, reason: str) -> None:
    """Release a thread's hold."""
    from audit.events import Signer
    from audit.retention import release_hold

    release_hold(thread, Signer.command(), reason=reason)
    click.echo(f"Thread {thread} is no longer on hold.")


@hold_command.command("list")
@on_site
def list_holds() -> None:
    """Print each held thread, with its flow, since when it is held, and by whom."""
    from audit.models import Hold

    holds = Hold.objects.order_by("since").values_list("thread_id", "thread__flow", "since", "by_name")
    print_table([thread, flow, f"{since:%Y-%m-%d}", by] for thread, flow, since, by in holds)


@click.group("key")
def key_command() -> None:
    """Show or rotate the signing key.

    It signs decisions, checkpoints and bundles.
    """


@key_command.command()
@on_site
def show() -> None:
    """Print the public key, as PEM. After a rotation, the earlier keys follow it, each with what it signed."""
    from workflow.signing.keys import keyring

    click.echo(keyring().published_pem(), nl=False)


@key_command.command()
@on_site
def rotate() -> None:
    """Sign with a new key from now on. The old key stays trusted only for what it has already signed."""
    from audit.events import Signer
    from audit.rotation import rotate_key
    from workflow.signing.keys import key_folder

    click.echo(rotate_key(Signer.command()))
    click.echo(f"Copy {key_folder()} to every other machine, and give auditors `vidima key show` again.", err=True)


@key_command.command()
@click.confirmation_option(
    prompt="Every start and send key that was used will count as new, and a missing signing key is replaced. Go on?"
)
def forget() -> None:
    """Go on after the keys were lost for good. A repeated start or send then acts again."""
    require_database()

    from audit.log.sealer import adopt_log
    from vidima.processes.setup import prepare
    from workflow.signing.keys import SIGNING_KEY, ensure_keys, key_folder
    from workflow.store.keys import forget_keys

    if is_replaced := not (key_folder() / SIGNING_KEY).exists():
        ensure_keys()
        adopt_log()
        click.echo(f"Made a new signing key. Copy {key_folder()} to every other machine.", err=True)
    prepare(migrate=is_replaced)  # `vidima migrate` had no key to do it with
    if forget_keys(by=Actor.command(), has_new_key=is_replaced):
        click.echo("Keys that were used before now count as new. Replace each webhook's secret.", err=True)


@click.command("reindex")
@on_site
def reindex_command() -> None:
    """Rebuild the indexes of the audit pages and of search."""
    from audit.index import update
    from audit.search import index

    update.rebuild()
    index.rebuild()
    click.echo("The audit pages' index is up to date, and so is the search index.", err=True)


class Days(click.ParamType[int | str]):
    name = f"days|{FOREVER}"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return FOREVER if str(value).lower() == FOREVER else click.IntRange(0).convert(value, param, ctx)


@click.group("retention")
def retention_command() -> None:
    """Manage how long threads are kept after they end."""


@retention_command.command("set")
@click.argument("flow")
@click.option("--content", type=Days(), help="Days until a thread's content is erased.")
@click.option("--metadata", type=Days(), help="Days until the whole thread is deleted, leaving a tombstone.")
def set_retention(flow: str, content: int | str | None, metadata: int | str | None) -> None:
    """Set a flow's periods. One that is not given stays as it is. They apply to threads that have ended, too."""
    if content is None and metadata is None:
        raise click.UsageError("Give --content, --metadata or both.")

    join_site()

    from audit.events import Signer
    from audit.retention import set_periods

    given = {"content_days": content, "metadata_days": metadata}
    changes = {name: None if days == FOREVER else int(days) for name, days in given.items() if days is not None}
    content_days, metadata_days, *_ = set_periods(flow, Signer.command(), **changes)
    click.echo(f"{flow}: content {_kept(content_days, metadata_days)}, metadata {_kept(metadata_days)}.")
    click.echo("`vidima retention run --dry-run` lists what the sweeper will now delete.", err=True)


@retention_command.command("show")
@on_site
def show_retention() -> None:
    """Print each flow's periods."""
    from audit.retention import periods_of_all_flows

    rows = [
        [flow, _kept(each.content_days, each.metadata_days), _kept(each.metadata_days)]
        if each
        else [flow, *[FOREVER] * 2]
        for flow, each in periods_of_all_flows().items()
    ]
    print_table([["FLOW", "CONTENT", "METADATA"], *rows])


@retention_command.command()
@click.option("--dry-run", is_flag=True, help="List what is due, and change nothing.")
@on_existing_site
def run(dry_run: bool) -> None:
    """Erase and expire what is due, as the sweeper does from time to time. Prints a line for each thread."""
    from audit.events import Signer
    from audit.retention import due_threads, enforce
    from audit.scrub import STILL_IN_FILES, scrub

    done = left = 0
    for due, refusal in ((due, None) for due in due_threads()) if dry_run else enforce(Signer.command()):
        if refusal:
            left += 1
            click.echo(f"Left {due.thread_id} alone: {printable(refusal)}", err=True)
        else:
            done += 1
            click.echo(f"{due.action}  {due.thread_id}  {due.flow}  ended {due.finished_at:%Y-%m-%d}")
    click.echo(f"{done:,} due. Nothing was changed." if dry_run else f"{done:,} done.", err=True)
    if not dry_run and not scrub():
        click.echo(STILL_IN_FILES, err=True)
    if left:
        raise click.ClickException(f"{left:,} could not be done.")


def _kept(*periods: int | None) -> str:
    days = min((each for each in periods if each is not None), default=None)
    return FOREVER if days is None else f"{days:,} {'day' if days == 1 else 'days'}"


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
def verify_command(bundle: Path | None, keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    """Verify an evidence bundle, or the whole database.

    Prints the first problem that it finds.
    """
    _refuse_empty_folders(kept)
    if bundle is None:
        _verify_database(keys, kept)
    elif keys:
        _verify_bundle(bundle, keys, kept)
    else:
        raise click.UsageError(
            "A bundle cannot be verified with its own keys. Give --key, a file from `vidima key show`."
        )


def _refuse_empty_folders(kept: tuple[Path, ...]) -> None:
    from audit.log.checkpoints import SUFFIX, checkpoint_files

    for folder in kept:
        if next(checkpoint_files([folder]), None) is None:
            raise click.UsageError(f"{folder} holds no {SUFFIX} file.")


def _verify_bundle(bundle: Path, keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    from audit.verifier.bundle import verify_bundle
    from workflow.signing.keys import read_public_keys

    try:
        manifest, history, checkpoint, _, is_report_trusted = verify_bundle(bundle, read_public_keys(keys), kept=kept)
    except Unverified as fault:
        raise _failure(str(fault)) from None
    ledger, graph = history.ledger, history.gates.graph
    first = ledger.started.data["version"]
    moved = "" if first == graph.version else f", moved from {first}"
    content = "erased" if ledger.erasure else f"{len(history.blobs):,} blobs" if manifest["content"] else "left out"
    click.echo("The bundle verifies.")
    print_table(
        [
            ["Thread", history.chain],
            ["Flow", f"{graph.name}, version {graph.version}{moved}"],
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
            "Release 0.1 exported it, with a key that is now retired. The log proves its events and content, "
            "but not report.html or the line Exported. Export the thread again for those."
        )


@on_existing_site
def _verify_database(keys: tuple[Path, ...], kept: tuple[Path, ...]) -> None:
    from django.db import DatabaseError

    from audit.integrity.database import labelled_counts, verify_now
    from workflow.signing.keys import read_public_keys

    result = verify_now(Actor.command(), kept=kept, keys=read_public_keys(keys) or None)
    try:
        result.save()
    except DatabaseError:
        click.echo("The result could not be saved for the page. Is this connection read-only?", err=True)
    if result.fault:
        raise _failure(result.fault)
    click.echo("The database verifies.")
    print_table([[label, f"{count:,}"] for label, count in labelled_counts(result.counts)], indent="  ")
    if not result.counts.get("checkpoints"):
        click.echo("Without --checkpoint, a rollback to an earlier state would not show.", err=True)


def _failure(fault: str) -> click.ClickException:

    return click.ClickException(f"Verification failed: {printable(fault, width=1_000)}.")
