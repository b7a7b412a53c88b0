"""Commands that repair a thread: patch and fork."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from vidima.cli.base import on_site, print_table, printable
from workflow.machine.enums import Actor

if TYPE_CHECKING:
    from workflow.repairs import Preview


def _values(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
    from workflow.definition.stored_json import read_json

    values = {}
    for field, equals, text in (each.partition("=") for each in given):
        if not equals or field in values:
            raise click.BadParameter("""give each field once, as FIELD=JSON, such as 'note="Hello"'.""")
        try:
            values[field] = read_json(text.encode(errors="surrogateescape"))
        except ValueError as error:
            problem = f"the value of {printable(field)} is not JSON: {error}. Text needs double quotes."
            raise click.BadParameter(problem) from error
    return values


values = click.option(
    "--set",
    "values",
    metavar="FIELD=JSON",
    multiple=True,
    callback=_values,
    help="The whole new value of a field, or of a member such as lines.0.sku. Repeat it for several.",
)
reason = click.option("--reason", help="The reason, which is signed for the audit record.")
dry_run = click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")


@click.command("patch")
@click.argument("thread")
@values
@click.option("--step", type=int, help="Inside a fork or a map: any step of the branch to patch.")
@reason
@dry_run
@on_site
def patch_command(thread: str, values: dict[str, object], step: int | None, reason: str | None, dry_run: bool) -> None:
    """Correct a thread's state, and print its status.

    An approval does not cover a patched value, so the thread may go back to its gate. A failed thread stays failed
    until it is retried.
    """
    from workflow.repairs import patch_thread, preview_patch
    from workflow.serializers import get_thread

    if not values:
        raise click.UsageError("Give --set FIELD=JSON.")
    if dry_run:
        _describe(preview_patch(thread, values, step=step))
        return
    lines = patch_thread(thread, values, step=step, by=Actor.command(), authenticated="command", reason=_given(reason))
    click.echo("\n".join(lines), err=True)
    click.echo(get_thread(thread).status)


@click.command("fork")
@click.argument("thread")
@click.option("--from-step", "step", type=int, required=True, help="The step to run again, counted from 1.")
@values
@reason
@dry_run
@on_site
def fork_command(thread: str, step: int, values: dict[str, object], reason: str | None, dry_run: bool) -> None:
    """Start a new thread from a step of this one, and print its id.

    It runs on the newest version. Approvals do not carry over, and an effect that has already run waits for an admin.
    """
    from workflow.repairs import fork_thread, preview_fork

    if dry_run:
        _describe(preview_fork(thread, step, values, by=Actor.command()))
        return
    forked = fork_thread(thread, step, values, by=Actor.command(), authenticated="command", reason=_given(reason))
    click.echo("\n".join(forked.consequences), err=True)
    click.echo(forked.id)


def _given(reason: str | None) -> str:
    if reason is None:
        raise click.UsageError("Give --reason, or --dry-run.")
    return reason


def _describe(preview: "Preview") -> None:
    from workflow.definition.converters import same
    from workflow.definition.stored_json import Json, plain

    def changes(name: str, old: Json, new: Json) -> Iterator[tuple[str, Json, Json]]:
        if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys() and not same(old, new):
            for key in (key for key in new if not same(old[key], new[key])):
                yield from changes(f"{name}.{key}", old[key], new[key])
        else:
            yield name, old, new

    def shown(value: Json) -> str:
        return "not set" if value is ... else printable(json.dumps(value, ensure_ascii=False))

    for field, value in preview.changed.items():
        before = plain(preview.before[field]) if field in preview.before else ...
        for name, old, new in changes(field, before, plain(value)):
            print_table([[name, "was", shown(old)], ["", "becomes", shown(new)]])
    click.echo("\n".join(preview.consequences))
