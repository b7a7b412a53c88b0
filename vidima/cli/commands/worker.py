import sys

import click

from vidima.cli import options
from vidima.cli.joining import once_database_answers


@click.command("worker")
@options.workers
@options.pool
@click.option("--queue", "queues", multiple=True, help="Take from this queue alone: vidima, or vidima.bulk (batches).")
@once_database_answers
def command(workers: int, pool: str, queues: tuple[str, ...]) -> None:
    """Run the nodes of threads.

    SIGTERM lets the steps in hand finish, and starts no other.
    """
    from vidima.celery import QUEUES
    from vidima.processes.waiting import wait_for_database
    from vidima.processes.worker import work
    from workflow.engine.definitions import register_all
    from workflow.engine.marks import require_writable

    if unknown := set(queues) - set(QUEUES):
        raise click.UsageError(f"There is no queue {min(unknown)}. The queues are {' and '.join(QUEUES)}.")
    wait_for_database(require_writable)
    wait_for_database(register_all)
    sys.exit(work(pool=pool, concurrency=workers, queues=queues or QUEUES))
