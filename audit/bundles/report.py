"""The printable report in a bundle. It is drawn from events and blobs alone, never from rows."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from audit.log.checkpoints import Checkpoint
from audit.verifier.bundle_format import content_name
from audit.verifier.references import references
from audit.verifier.threads import ThreadHistory
from workflow.definition.stored_json import labelled
from workflow.engine import content
from workflow.engine.summaries import error_message
from workflow.money import usd_text
from workflow.rules.patches import Verb, unpack
from workflow.rules.records import EventRecord
from workflow.signing.envelopes import Statement
from workflow.web import formats, text

MAX_SHOWN_CHARACTERS = 20_000
MAX_SHOWN_DEPTH = 4


class Shown(NamedTuple):
    """A blob as the report has it: its value, or a note that stands in for it."""

    value: Any = None
    note: str = ""


def render_report(
    history: ThreadHistory, events: Iterable[EventRecord], manifest: Statement, checkpoint: Checkpoint, key_id: str
) -> Iterator[str]:
    """In pieces, so that a long thread is never in memory."""
    jinja = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    jinja.filters.update(marked=_marked, label=formats.label, when=_when, usd=usd_text)
    return jinja.get_template("report.html").generate(
        history=history,
        ledger=history.ledger,
        events=events,
        manifest=manifest,
        checkpoint=checkpoint,
        key_id=key_id,
        max_depth=MAX_SHOWN_DEPTH,
        references=references,
        shown=partial(_shown, history, included=manifest["content"]),
    )


def _shown(history: ThreadHistory, digest: str, key: str = "", *, included: bool) -> Shown:
    if digest in history.erased:
        return Shown(note="Erased")
    if not included:
        return Shown(note="Left out of this bundle")
    body = content.read(history.chain, digest)
    whole = body.decode(errors="replace")
    if key == "error_ref" and (message := error_message(whole)) != whole.strip():
        return Shown(message[:MAX_SHOWN_CHARACTERS], f"The traceback is in {content_name(digest)}")
    if len(whole) > MAX_SHOWN_CHARACTERS:
        return Shown(whole[:MAX_SHOWN_CHARACTERS], f"Cut short here. All of it is in {content_name(digest)}")
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        if key == "input_ref":
            return Shown({name: labelled(value) for verb, name, value in unpack(body) if verb != Verb.CLEAR})
        if key in ("output_ref", "patch_ref"):
            return Shown(
                {
                    name if verb == Verb.SET else f"{name} ({verb})": labelled(value)
                    for verb, name, value in unpack(body)
                }
            )
        if key in ("ref", "request_ref", "reply_ref", "summary_ref", "discrepancies_ref"):
            return Shown(labelled(json.loads(whole)))
    return Shown(whole)


def _marked(value: object) -> str:
    return text.marked(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def _when(moment: datetime | str) -> str:
    moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
