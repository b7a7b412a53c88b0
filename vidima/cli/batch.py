"""Commands for batches."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vidima.cli import base
from vidima.cli.base import dollars, on_site, print_json_array, print_table
from workflow.machine.enums import Actor

if TYPE_CHECKING:
    from workflow.batches.results import Progress
    from workflow.models.operations import Batch


FORMATS = ("csv", "xlsx", "jsonl")


@click.group("batch")
def batch_command() -> None:
    """Show and cancel batches, and write their results.

    `vidima start FLOW --file F` starts one, as the upload page does.
    """


@batch_command.command("list")
@click.option("--limit", type=click.IntRange(1, 500), default=20, help="Only this many.")
@base.as_json
@on_site
def list_batches(limit: int, as_json: bool) -> None:
    """List batches, newest first."""
    from workflow.batches.results import progress_of
    from workflow.models.operations import Batch

    found = list(map(_summary, progress_of(list(Batch.objects.order_by("-created_at")[:limit]))))
    if as_json:
        print_json_array(found)
    elif found:
        rows = [
            [*(each[key] for key in ("id", "flow", "status", "rows")), dollars(each["cost_usd"]), each["file"]]
            for each in found
        ]
        print_table([["BATCH", "FLOW", "STATUS", "ROWS", "COST", "FILE"], *rows])
    else:
        click.echo("No batches yet. Start one with `vidima start FLOW --file F`.", err=True)


@batch_command.command()
@click.argument("batch")
@base.as_json
@on_site
def show(batch: str, as_json: bool) -> None:
    """Show a batch's progress and cost."""
    from workflow.batches.results import progress_of

    found = _batch(batch)
    shown = _summary(progress_of([found])[0])
    if as_json:
        click.echo(json.dumps(shown, indent=2))
        return
    facts = {
        "Batch": found.id,
        "File": found.name,
        "Flow": f"{found.flow}, version {found.version}",
        "Status": f"{shown['status']} {shown['reason']}",
        "Cost": dollars(shown["cost_usd"]),
        "Rows": found.size,
    }
    print_table(facts.items())
    print_table(shown["counts"].items(), indent="  ")


@batch_command.command()
@click.argument("batch")
@click.option("--reason", required=True, help="The reason, for the audit record.")
@on_site
def cancel(batch: str, reason: str) -> None:
    """Start no more of a batch's rows, and cancel its threads that have not ended."""
    from workflow.batches.actions import cancel_batch, run_bulk_action
    from workflow.batches.results import progress_of

    found = _batch(batch)
    run_bulk_action(cancel_batch(found, by=Actor.command(), reason=reason))
    found.refresh_from_db()
    click.echo(progress_of([found])[0].status)


@batch_command.command()
@click.argument("batch")
@click.option("--out", type=click.File("wb"), default="-", help="The file to write; standard output without it.")
@click.option("--format", "kind", type=click.Choice(FORMATS), help="By default the extension of --out, or else csv.")
@on_site
def results(batch: str, out: Any, kind: str | None) -> None:
    """Write each row's status, cost and state, in the file's order."""
    from workflow.batches.results import export_results

    found = _batch(batch)
    extension = Path(str(getattr(out, "name", ""))).suffix.removeprefix(".").lower()
    for part in export_results(found, kind or (extension if extension in FORMATS else "csv"), by=Actor.command()):
        out.write(part)


def _batch(id: str) -> "Batch":
    from django.core.exceptions import ValidationError

    from workflow.models.operations import Batch

    try:
        return Batch.objects.get(id=id)
    except (Batch.DoesNotExist, ValidationError):
        raise click.ClickException(f"There is no batch {id!r}. `vidima batch list` shows their ids.") from None


def _summary(progress: "Progress") -> dict[str, Any]:
    from workflow.machine.wording import sentence

    batch, cost = progress.batch, progress.cost_usd
    return {
        "id": str(batch.id),
        "flow": batch.flow,
        "version": batch.version,
        "file": batch.name,
        "status": progress.status,
        "reason": sentence(batch.trouble),
        "rows": batch.size,
        "counts": dict(progress.parts),
        "cost_usd": None if cost is None else f"{cost:f}",
    }
