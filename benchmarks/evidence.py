"""Peak memory of `vidima verify` and `vidima export`, on a small database and on a large one.

    DATABASE_URL=postgres://user@host/postgres python -m benchmarks.evidence --threads 100000

It makes a database of its own on that server. One thread of ten steps runs through the engine; the rest are copies of
it, each hashed and sealed as a chain of its own.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from uuid import UUID, uuid4

import click
import django
from django.core.management import call_command
from django.db import connection, transaction

import vidima
from tests.servers import postgres_database
from vidima import END, START, Context, Flow, Input, Patch, Replace, State

SMALL = 1_000

# The kernel's own figure for the process: what `wait4` reports would include this one's memory, from before the exec.
MEASURED = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
from vidima.cli import main
main()
"""


class Page(State):
    size: Input[int]
    text: Replace[str]


def chain_of(steps: int) -> Flow[Page]:
    flow, nodes = Flow(f"chain{steps}", Page), []
    for number in range(steps):

        def write(page: Page, ctx: Context) -> Patch:
            return Page.text.set(os.urandom(page.size // 2).hex())

        write.__name__ = f"write{number}"
        nodes.append(flow.pure(writes=[Page.text])(write))
    flow.chain(START, *nodes, END)
    return flow


def run(steps: int, size: int) -> UUID:
    from workflow.serializers import get_thread
    from workflow.worker import drive_thread

    thread = get_thread(vidima.start(chain_of(steps), {"size": size})).id
    while not get_thread(thread).has_ended:
        drive_thread(thread)
    return thread


def copy_thread(original: UUID, count: int) -> None:
    from audit.index.update import update_index
    from audit.log.sealer import seal
    from audit.models import Unindexed
    from workflow.machine.chain import event_hash
    from workflow.models import Blob, Event, StoredStep, Thread, Unsealed
    from workflow.models.fields import json_text

    events = list(Event.objects.filter(chain=original).order_by("seq").values())
    for event in events:
        del event["chain"], event["hash"]
    rows = [list({**event, "data": json_text(event["data"])}.values()) for event in events]
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("CREATE TEMPORARY TABLE copies (id uuid, head text) ON COMMIT DROP")
        heads = {}
        with cursor.copy(f"COPY {Event._meta.db_table} (chain, hash, {', '.join(events[0])}) FROM STDIN") as copy:
            for chain in (uuid4() for _ in range(count)):
                for event, row in zip(events, rows, strict=True):
                    heads[chain] = event_hash(chain=chain, previous=heads.get(chain, ""), **event)
                    copy.write_row([chain, heads[chain], *row])
        with cursor.copy("COPY copies FROM STDIN") as copy:
            for row in heads.items():
                copy.write_row(row)
        for model, key in [(Thread, "id"), (StoredStep, "thread_id"), (Blob, "chain")]:
            columns = [field.column for field in model._meta.concrete_fields]
            values = [{key: "copies.id", "head": "copies.head"}.get(column, f'it."{column}"') for column in columns]
            cursor.execute(
                f"""INSERT INTO {model._meta.db_table} ("{'", "'.join(columns)}")
                SELECT {", ".join(values)} FROM copies, {model._meta.db_table} it WHERE it.{key} = %s""",
                [original],
            )
        cursor.execute(f"INSERT INTO {Unsealed._meta.db_table} (chain, seq) SELECT id, %s FROM copies", [len(events)])
        cursor.execute(f"INSERT INTO {Unindexed._meta.db_table} (thread_id) SELECT id FROM copies")
        cursor.execute("ANALYZE")
    seal()
    update_index()


def measure(label: str, *command: object) -> None:
    began, before = time.monotonic(), os.times()
    output = subprocess.run([sys.executable, "-c", MEASURED, *map(str, command)], capture_output=True, text=True)
    if output.returncode:
        raise click.ClickException(output.stderr)
    peak, cpu = int(output.stdout.split()[-1]) / 1024, sum(os.times()[2:4]) - sum(before[2:4])
    click.echo(f"{label:<44}{peak:7.1f} MiB{cpu:8.1f} s of CPU{time.monotonic() - began:8.1f} s")


@click.command()
@click.option("--threads", type=click.IntRange(SMALL + 1), default=100_000)
def main(threads: int) -> None:
    with tempfile.TemporaryDirectory() as home, postgres_database(os.environ["DATABASE_URL"]) as url:
        os.environ.update(DATABASE_URL=url, VIDIMA_HOME=home, CELERY_BROKER_URL="memory://")
        os.environ["DJANGO_SETTINGS_MODULE"] = "vidima.settings"
        django.setup()
        from workflow.config import configure
        from workflow.signing.keys import ensure_keys, keyring

        configure()
        ensure_keys()
        call_command("migrate", verbosity=0)
        original, bundle, key = run(10, 200), Path(home, "bundle.zip"), Path(home, "public.pem")
        key.write_text(keyring().public_pem())
        for total, more in [(SMALL, SMALL - 1), (threads, threads - SMALL)]:
            copy_thread(original, more)
            measure(f"verify, {total:,} threads", "verify")
            measure(f"export one of {total:,} threads", "export", original, "--out", bundle)
        for steps in (100, 200):
            measure(f"export a thread of {steps // 2} MiB", "export", run(steps, 2**19), "--out", bundle)
            measure("verify its bundle", "verify", bundle, "--key", key)


if __name__ == "__main__":
    main()
