import json
import sys
from collections import Counter
from contextlib import redirect_stdout
from typing import Any

import click

from vidima.cli import options

SAME, DIFFERS, NO_RECORDING, UNREADABLE = "same", "differs", "no_recording", "cannot_replay"


@click.command("replay")
@click.argument("threads", metavar="[THREAD]...", nargs=-1)
@click.option("--flow", "flow_name", metavar="FLOW", help="Replay every thread of this flow that is not erased.")
@click.option("--pinned", is_flag=True, help="Use the version of the flow that each thread ran on, not the newest.")
@options.as_json
def command(threads: tuple[str, ...], flow_name: str | None, pinned: bool, as_json: bool) -> None:
    """Run today's code on what a thread recorded, and compare.

    No model, tool or effect is reached, and the thread is left as it is. Exits 0 if path and state agree.
    """
    if bool(threads) == bool(flow_name):
        raise click.UsageError("Give either threads or --flow.")

    from vidima.cli.site import join_site

    join_site()

    from vidima.cli.waiting import progress_bar

    ids = list(threads) or _threads_of(flow_name or "")
    if len(ids) == 1:
        results = [_replayed(ids[0], pinned)]
    else:
        with progress_bar() as progress:
            results = [_replayed(id, pinned) for id in progress.track(ids, description="Replaying")]
    if as_json:
        click.echo(json.dumps(results, indent=2))
    else:
        _describe(results)
    if any(result["result"] != SAME for result in results):
        raise click.exceptions.Exit(1)


def _threads_of(flow_name: str) -> list[str]:
    from workflow.definition.loading import flow_named
    from workflow.errors import Refused
    from workflow.models import Thread

    found = Thread.objects.filter(flow=flow_named(flow_name).name, erased_at=None).order_by("created_at")
    if ids := [str(id) for id in found.values_list("id", flat=True)]:
        return ids
    raise Refused(f"{flow_name} has no thread to replay.")


def _replayed(id: str, pinned: bool) -> dict[str, Any]:
    from audit.replay.reading import transcript_of
    from audit.replay.replaying import replay
    from workflow.definition.loading import flow_named
    from workflow.engine.code import code_of
    from workflow.errors import Refused

    blank: dict[str, Any] = {"thread": id, "result": SAME, "at": None, "step": None, "how": []}
    try:
        original = transcript_of(id)
        with redirect_stdout(sys.stderr):  # nodes may print
            outcome = replay(original, code_of(original.thread) if pinned else flow_named(original.thread.flow))
    except Refused as refusal:
        return blank | {"result": UNREADABLE, "how": [str(refusal)]}
    if (difference := outcome.difference) is None:
        return blank
    result = NO_RECORDING if outcome.lacks_recording else DIFFERS
    return blank | {"result": result, "at": str(difference), "step": difference.step, "how": difference.how}


def _describe(results: list[dict[str, Any]]) -> None:
    from vidima.cli.terminal import printable

    headings = {
        DIFFERS: "differs at {at}:",
        NO_RECORDING: "lacks a recording at {at}:",
        UNREADABLE: "cannot be replayed:",
    }
    for result in (each for each in results if each["result"] != SAME):
        lines = [f"{result['thread']} {headings[result['result']].format(**result)}", *result["how"]]
        click.echo("\n  ".join(map(printable, lines)), err=result["result"] == UNREADABLE)
    counts = Counter(result["result"] for result in results)
    if len(results) > 1:
        click.echo(f"{counts[SAME]:,} of {len(results):,} threads replay alike.")
    elif counts[SAME]:
        click.echo(f"{results[0]['thread']} replays alike: path and state agree.")
