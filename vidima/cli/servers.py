"""Commands that run and maintain an installation: its processes, database and backups."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from vidima.cli import base
from vidima.cli.base import join_site, on_site, on_site_when_ready, print_json_array, print_table
from vidima.processes.supervisor import Child, Supervisor
from workflow.machine.enums import Actor


@click.command("backup")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def backup_command(folder: Path) -> None:
    """Back up the database, keys and workspaces into DIR.

    Safe while Vidima runs. The earlier backup in DIR is removed after the new one is complete.
    """

    join_site(prepare=False)  # a database that waits for an upgrade is backed up as it is

    from vidima.backups import back_up

    click.echo(back_up(folder))
    click.echo("The backup holds the signing key: whoever can read it can sign approvals.", err=True)


@click.command("demo")
@base.port
@base.workers
@base.pool
@click.option(
    "--history/--no-history",
    default=True,
    help="Pay 130 invoices in the background, so that their gate learns its risk.",
)
def demo_command(port: int, workers: int | None, pool: str | None, history: bool) -> None:
    """Run the examples, with accounts and sample threads.

    This is `up`, plus the examples' outside services. Each start gives the demo's accounts new passwords.
    """
    from vidima.installation import open_site, use_flows
    from workflow.config import config

    open_site(prepare=False)
    if config().production:
        raise click.ClickException("The demo makes accounts with every role, so it does not run in production.")
    open_site(migrate=True)

    from vidima.examples import demo, payables
    from vidima.examples.services import service_command

    use_flows(*dict.fromkeys([*config().flows, *demo.FLOWS]))
    services = [
        Child("example service", service_command(config().home)),
        Child("example ERP", [sys.executable, "-m", f"{payables.__name__}.erp"]),
    ]
    with _serving(port=port, workers=workers, pool=pool, services=services) as (url, supervisor):
        accounts = demo.demo_accounts()
        click.echo("Preparing the sample threads ...", err=True)
        usernames = {account.role: account.username for account in accounts}
        demo.seed(usernames)
        width = max(len(account.username) for account in accounts)
        table = "\n".join(f"  {account.username:{width}}  {account.password}" for account in accounts)
        click.echo(f"Vidima is at {url}\n\nSign in as one of these, each with the role of its name:\n\n{table}\n")
        click.echo(f"Invoices to upload are in {payables.folder() / 'scans'}\nCtrl-C stops it.", err=True)
        if history:
            threading.Thread(target=demo.seed_history, args=[usernames], daemon=True).start()
        supervisor.run()


@click.command("doctor")
@base.as_json
def doctor_command(as_json: bool) -> None:
    """Check settings, database, key, flows, broker and processes.

    Says how to fix each problem, and exits with 1 if any check fails.
    """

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

    join_site(prepare=False)

    from vidima.backups import restore
    from workflow.health import check_restore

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
    """Acknowledge that the database was restored from a copy.

    New threads can then run effects again. This lists the effects that are known to have started since the copy was
    made. Each effect of a thread that is unfinished now, or that repeats a lost thread, still waits at /reconcile/
    before it runs.
    """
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
@on_site_when_ready
def sweeper_command() -> None:
    """Queue due retries, expire deadlines, and run periodic tasks."""
    from workflow.health import SWEEPER, start_heartbeat
    from workflow.sweeper import Sweeper

    stop = threading.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        # From another thread, since the signal may interrupt this one while it holds the event's lock.
        signal.signal(signum, lambda *_: threading.Thread(target=stop.set).start())
    stop_heartbeat = start_heartbeat(SWEEPER)
    Sweeper().run(stop)
    stop_heartbeat()


@click.command("up")
@base.port
@base.workers
@base.pool
@click.option("--reload", is_flag=True, help="Restart the processes when a Python file beside the flows is edited.")
def up_command(port: int, workers: int | None, pool: str | None, reload: bool) -> None:
    """Run the site, a worker and the sweeper on this machine.

    Sets up the database and keys first, and restarts any process that dies.
    """
    from vidima.installation import open_site

    open_site(migrate=True)

    from django.contrib.auth import get_user_model

    from vidima.processes import reloader
    from workflow.runtime.registry import newest_flows, refuse_load_problems

    edits = reloader.edits() if reload else None
    if not (reload or newest_flows()):
        refuse_load_problems()  # otherwise they are logged, and the other flows run
    flows = ", ".join(newest_flows())
    notes = [f"Flows: {flows}" if flows else "No flows. Name a module or .py file in VIDIMA_FLOWS."]
    if not get_user_model()._default_manager.exists():
        notes.append("No accounts. Make one: vidima user add NAME --role operator --role reviewer")
    with _serving(port=port, workers=workers, pool=pool) as (url, supervisor):
        click.echo(f"Vidima is at {url}")
        click.echo("\n".join([*notes, "Ctrl-C stops it."]), err=True)
        if edits:
            reloader.reload_on(edits, supervisor, check=[*_own_command(), "check"])
        supervisor.run()


@click.command("web")
@click.option("--host", default="127.0.0.1", help="The address to listen on. Name the site in ALLOWED_HOSTS too.")
@base.port
@click.option("--threads", type=click.IntRange(1), default=8, help="How many views run at once. A stream holds none.")
@click.option(
    "--proxy",
    envvar="VIDIMA_PROXY",
    help="The address of the TLS proxy, whose X-Forwarded-For and -Proto are trusted; * for any. "
    "In production the default is 127.0.0.1.",
)
@click.option("--socket", "inherited", type=int, hidden=True, help="A socket that the supervisor has bound.")
@on_site_when_ready
def web_command(host: str, port: int, threads: int, proxy: str | None, inherited: int | None) -> None:
    """Run only the web server."""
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
@click.option(
    "--queues",
    "--queue",
    multiple=True,
    metavar="NAMES",
    help="Take only these queues, with commas between. `default` has the nodes that name none.",
)
@on_site_when_ready
def worker_command(workers: int | None, pool: str | None, queues: tuple[str, ...]) -> None:
    """Run the nodes of threads.

    On SIGTERM it finishes its running steps and starts no others.
    """
    from vidima.processes.setup import wait_for_database
    from vidima.processes.worker import work
    from workflow.store.queries import register_all
    from workflow.store.restores import require_writable

    wait_for_database(require_writable)
    wait_for_database(register_all)
    sys.exit(work(pool=pool, concurrency=workers, queues=_broker_queues(queues)))


def _broker_queues(options: Sequence[str]) -> list[str]:
    """The two halves of the default queue can also be named, as the broker names them."""
    from workflow.broker import BULK_QUEUE, QUEUE, queue_name
    from workflow.machine.enums import Priority
    from workflow.scheduler import known_queues

    known = {queue: {queue_name(queue, priority) for priority in Priority} for queue in sorted(known_queues())}
    choices = known | {name: {name} for name in (QUEUE, BULK_QUEUE)}
    chosen = [name.strip() for option in options for name in option.split(",")] or list(known)
    if unknown := [name for name in chosen if name not in choices]:
        raise click.UsageError(f"No loaded flow has a queue {unknown[0]!r}. The queues are: {', '.join(choices)}.")
    return sorted({name for queue in chosen for name in choices[queue]})


@contextmanager
def _serving(
    *, port: int, workers: int | None, pool: str | None, services: Sequence[Child] = ()
) -> Iterator[tuple[str, Supervisor]]:
    """Run web, worker and sweeper until the block ends. Yields the site's URL once the site answers."""
    from django.db import connections

    from vidima.installation import record_last_run
    from vidima.processes import web
    from workflow.config import config
    from workflow.store.queries import register_all

    register_all()
    connections.close_all()
    with web.bind(port) as listener:
        record_last_run()
        vidima = _own_command()
        socket = listener.fileno()
        options = [f"--{name}={value}" for name, value in (("workers", workers), ("pool", pool)) if value]
        children = [
            *services,
            Child("worker", [*vidima, "worker", *options]),
            Child("sweeper", [*vidima, "sweeper"]),
            Child("web", [*vidima, "web", "--socket", str(socket)], inherits=[socket]),
        ]
        port = listener.getsockname()[1]
        url = f"http://localhost:{port}"  # not 127.0.0.1, where browsers refuse passkeys
        if not (config().production or os.environ.get("VIDIMA_URL")):  # production has the site's own name
            os.environ["VIDIMA_URL"] = url
        has_started = False
        with Supervisor(children) as supervisor:
            supervisor.run_until(lambda: web.is_healthy(port))
            has_started = True
            yield url, supervisor
        if not has_started:  # it was stopped before the site answered
            raise click.exceptions.Exit


def _own_command() -> list[str]:
    """The command line before the subcommand: `vidima`, `python -m vidima` or `manage.py vidima`."""
    subcommand = sys.argv.index(str(click.get_current_context().info_name), 1)
    return [sys.executable, *sys.orig_argv[1 : subcommand - len(sys.argv)]]
