import signal
import socket
import sys
import threading
from pathlib import Path

import click

from vidima.cli import base
from vidima.cli.base import on_site, once_database_answers


@click.command("backup")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def backup_command(folder: Path) -> None:
    """Back up the database, keys and workspaces into DIR.

    Safe while Vidima runs. The backup that DIR held before is removed once the new one is whole.
    """
    from vidima.installation import join_site

    join_site(prepare=False)  # a database that waits for an upgrade is backed up as it is

    from vidima.backups import back_up

    click.echo(back_up(folder))
    click.echo("The backup holds the signing key: whoever can read it can sign approvals.", err=True)


@click.command("demo")
@base.port
@base.workers
@base.pool
def demo_command(port: int, workers: int, pool: str) -> None:
    """Run the examples, with accounts and sample threads.

    This is `up`, plus the examples' outside services. Each start gives the demo's accounts new passwords.
    """
    from vidima.installation import open_site, use_flows
    from workflow.config import config

    open_site(prepare=False)
    if config().production:
        raise click.ClickException("The demo makes accounts with every role, so it does not run in production.")
    open_site(migrate=True)

    from vidima.cli.serving import serving
    from vidima.examples import demo
    from vidima.examples.services import service_command
    from vidima.processes.supervisor import Child

    use_flows(*dict.fromkeys([*config().flows, *demo.FLOWS]))
    service = Child("example service", service_command(config().home))
    with serving(port=port, workers=workers, pool=pool, services=[service]) as site:
        accounts = demo.demo_accounts()
        click.echo("Preparing the sample threads ...", err=True)
        demo.seed({account.role: account.username for account in accounts})
        width = max(len(account.username) for account in accounts)
        table = "\n".join(f"  {account.username:{width}}  {account.password}" for account in accounts)
        click.echo(f"Vidima is at {site.url}\n\nSign in as one of these, each with the role of its name:\n\n{table}\n")
        click.echo("Ctrl-C stops it.", err=True)
        site.supervisor.run()


@click.command("doctor")
@base.as_json
def doctor_command(as_json: bool) -> None:
    """Check settings, database, key, flows, broker and processes.

    Says how to mend what it finds, and exits with 1 if any check fails.
    """
    from vidima.cli.base import print_json_array, print_table
    from vidima.installation import join_site

    join_site(prepare=False)

    from vidima.doctor import examine

    findings = list(examine())
    if as_json:
        print_json_array(finding._asdict() for finding in findings)
    else:
        print_table((finding.level, finding.part, finding.text) for finding in findings)
    sys.exit(any(finding.level == "failed" for finding in findings))


@click.command("migrate")
def migrate_command() -> None:
    """Set up or upgrade the database, and make missing keys."""
    from vidima.installation import open_site

    open_site(migrate=True)
    click.echo("The database is up to date.", err=True)


@click.command("restore")
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--replace", is_flag=True, help="Move aside a SQLite database, or other keys, that the home already has.")
def restore_command(folder: Path, replace: bool) -> None:
    """Restore the backup in DIR. Stop every process first.

    On PostgreSQL, DATABASE_URL must name an empty database. Afterwards every effect is held, until `vidima restored`.
    """
    from vidima.installation import join_site

    join_site(prepare=False)

    from vidima.backups import restore
    from workflow.health import check_restore
    from workflow.machine.enums import Actor

    manifest, aside = restore(folder, replace=replace, by=Actor.command())
    click.echo(f"Restored the backup of {manifest.made_at:%Y-%m-%d %H:%M:%S} UTC.")
    if aside:
        click.echo(f"What it replaced is in {aside}. Erasure does not reach that folder, so delete it when you can.")
    for check in check_restore():
        click.echo(f"{check.finding}. {check.advice}")


@click.command("restored")
@click.option("--list", "only_list", is_flag=True, help="List the lost effects, and acknowledge nothing.")
@on_site
def restored_command(only_list: bool) -> None:
    """Acknowledge that the database is an earlier copy, so that new threads can run effects again.

    Lists the effects that are known to have started since the copy was made. Each effect of a thread that is
    unfinished now, or that repeats a lost thread, still waits at /reconcile/ before it runs.
    """
    from vidima.cli.base import print_table
    from workflow.machine.enums import Actor
    from workflow.models import LostEffect
    from workflow.store.restores import detect, hold_effects

    detect(by=Actor.command())
    if lost := LostEffect.objects.filter(restore__acknowledged=False).order_by("started_at"):
        click.echo("These effects were started, and the database has no record of them:")
        print_table(
            (f"{each.started_at:%Y-%m-%d %H:%M:%S} UTC", each.flow, each.node, str(each.thread_id), f"key {each.key}")
            for each in lost
        )
    else:
        click.echo("No mark shows a lost effect. Effects whose marks are elsewhere, or lost, cannot be listed.")
    if only_list:
        return
    count = hold_effects(by=Actor.command())
    click.echo(f"The effects of {count:,} unfinished thread{'s' * (count != 1)} will wait to be reconciled.")
    click.echo("New threads run as usual, unless the marks show that they repeat a lost thread.", err=True)


@click.command("sweeper")
@once_database_answers
def sweeper_command() -> None:
    """Wake whatever is due: retries, deadlines, lost work."""
    from workflow.health import SWEEPER, start_heartbeat
    from workflow.sweeper import Sweeper

    stop = threading.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        # From another thread, since the signal may interrupt this one while it holds the event's lock.
        signal.signal(signum, lambda *_: threading.Thread(target=stop.set).start())
    leave = start_heartbeat(SWEEPER)
    Sweeper().run(stop)
    leave()


@click.command("up")
@base.port
@base.workers
@base.pool
def up_command(port: int, workers: int, pool: str) -> None:
    """Run the site, a worker and the sweeper on this machine.

    Sets up the database and keys first, and restarts any process that dies.
    """
    from vidima.installation import open_site

    open_site(migrate=True)

    from django.contrib.auth import get_user_model

    from vidima.cli.serving import serving
    from workflow.runtime.registry import newest_flows

    flows = ", ".join(newest_flows())
    notes = [f"Flows: {flows}" if flows else "No flows. Name a module or .py file in VIDIMA_FLOWS."]
    if not get_user_model()._default_manager.exists():
        notes.append("No accounts. Make one: vidima user add NAME --role operator --role reviewer")
    with serving(port=port, workers=workers, pool=pool) as site:
        click.echo(f"Vidima is at {site.url}")
        click.echo("\n".join([*notes, "Ctrl-C stops it."]), err=True)
        site.supervisor.run()


@click.command("web")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Name the site in ALLOWED_HOSTS too.")
@base.port
@click.option("--threads", type=click.IntRange(1), default=8, help="How many requests are served at once.")
@click.option(
    "--proxy",
    envvar="VIDIMA_PROXY",
    help="The address of the TLS proxy, whose X-Forwarded-For and -Proto are believed; * for any. "
    "In production the default is 127.0.0.1.",
)
@click.option("--socket", "inherited", type=int, hidden=True, help="A socket that the supervisor has bound.")
@once_database_answers
def web_command(host: str, port: int, threads: int, proxy: str | None, inherited: int | None) -> None:
    """Serve the site, and nothing else."""
    from vidima.processes import web
    from workflow.config import config

    if inherited is None:
        listener = web.bind(port, host)
        click.echo(f"Serving on {host}, port {listener.getsockname()[1]}")
    else:
        listener = socket.socket(fileno=inherited)
    web.serve(listener, threads=threads, proxy=proxy or (web.LOOPBACK if config().production else None))


@click.command("worker")
@base.workers
@base.pool
@click.option("--queue", "queues", multiple=True, help="Take from this queue alone: vidima, or vidima.bulk (batches).")
@once_database_answers
def worker_command(workers: int, pool: str, queues: tuple[str, ...]) -> None:
    """Run the nodes of threads.

    SIGTERM lets the steps in hand finish, and starts no other.
    """
    from vidima.celery import QUEUES
    from vidima.processes.setup import wait_for_database
    from vidima.processes.worker import work
    from workflow.store.queries import register_all
    from workflow.store.restores import require_writable

    if unknown := set(queues) - set(QUEUES):
        raise click.UsageError(f"There is no queue {min(unknown)}. The queues are {' and '.join(QUEUES)}.")
    wait_for_database(require_writable)
    wait_for_database(register_all)
    sys.exit(work(pool=pool, concurrency=workers, queues=queues or QUEUES))
