"""The checks of `vidima doctor`. They fix nothing."""

import re
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from django.core import checks
from django.db import Error, connection
from django.db.models import Count

from review.models import Decision
from vidima.models import Message
from vidima.processes.setup import damaged_routines, is_behind, require_key
from workflow.broker import celery_app
from workflow.config import config
from workflow.errors import DISK_FULL, FlowError, Refused, Unverified, is_disk_full
from workflow.health import State, check_health, check_restore
from workflow.machine.enums import LIVE, Actor
from workflow.models import Definition, Event, Thread
from workflow.runtime.registry import flows, load_problems
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import SIGNING_KEY, key_folder, keyring
from workflow.store import restores
from workflow.store.keys import refuse_wrong_secret
from workflow.store.outages import current_outages
from workflow.store.queries import code_for, refusal_of

MIN_FREE_BYTES = 1024 * 1024
# It quotes neither the address nor Celery's error, since either may show the password.
BAD_BROKER_URL = "CELERY_BROKER_URL is malformed. It must look like redis://user:password@host:6379/0, or amqp://..."

Level = Literal["ok", "warning", "failed"]
Notes = Iterator[tuple[Level, str]]


class Finding(NamedTuple):
    part: str
    level: Level
    text: str


def examine() -> Iterator[Finding]:
    yield from _examine("settings", _settings)
    yield from _examine("disk", _disk)
    yield from (database := _examine("database", _database))
    if all(finding.level != "failed" for finding in database):  # the rest all read it
        parts = {
            "key": _key,
            "marks": _marks,
            "flows": _flows,
            "broker": _broker,
            "processes": _processes,
            "providers": _providers,
            "webhooks": _webhooks,
        }
        for part, check in parts.items():
            yield from _examine(part, check)


def _examine(part: str, check: Callable[[], Notes]) -> list[Finding]:
    try:
        return [Finding(part, level, text) for level, text in check()]
    except (Refused, FlowError, Error, OSError) as error:
        return [Finding(part, "failed", DISK_FULL if is_disk_full(error) else str(error))]


def _settings() -> Notes:
    found = [
        each for each in checks.run_checks(include_deployment_checks=config().production) if not each.is_silenced()
    ]
    for message in found:
        yield "failed" if message.is_serious() else "warning", f"{message.msg} {message.hint or ''}".strip()
    if not found:
        yield "ok", "For production." if config().production else "For this machine alone, not for production."


def _disk() -> Notes:
    """Checked first: on a full disk no process can write its heartbeat, and would be reported as down."""
    home = config().home
    if home.exists() and (free := shutil.disk_usage(home).free) < MIN_FREE_BYTES:
        yield "failed", f"The disk of {home} is full: {free // 1024:,} KiB are free. Free some space on it."


def _database() -> Notes:
    if is_behind():
        raise Refused("It is empty, or behind this version of Vidima. Run `vidima migrate`.")
    if broken := damaged_routines():
        raise Refused(f"Missing, changed or disabled: {broken}. Run `vidima migrate`.")
    yield "ok", f"{connection.display_name} {'.'.join(map(str, connection.get_database_version()))}, up to date."
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            for setting in ("fsync", "synchronous_commit"):
                cursor.execute("SELECT current_setting(%s)", [setting])
                if cursor.fetchone()[0] == "off":
                    yield "warning", f"{setting} is off, so a crash can lose a commit and repeat an effect. Turn it on."


def _key() -> Notes:
    require_key()
    keys = keyring()
    path = key_folder() / SIGNING_KEY
    if newest := Decision.objects.exclude(authenticated="").select_related("request").order_by("id").last():
        event = Event.objects.get(chain=newest.request.thread_id, seq=newest.seq)
        try:
            verified_statement(event.data["envelope"], keys.trusted)
        except Unverified as fault:
            raise Refused(f"The newest decision fails here: {fault}. Are these the database's own keys?") from None
    refuse_wrong_secret()
    yield "ok", f"{keys.key_id[:12]}, in {key_folder()}."
    if path.stat().st_mode & stat.S_IROTH:
        yield "warning", f"Anyone on this machine can read {path}. Give it mode 600."


def _marks() -> Notes:
    restores.require_writable()
    restores.detect(by=Actor.command())
    for check in check_restore():
        raise Refused(f"{check.finding}. {check.advice}")
    yield "ok", f"The database has every effect that is marked in {restores.mark_folder()}."


def _flows() -> Notes:
    loaded = ", ".join(f"{flow.name} v{flow.version}" for flow in flows())
    yield ("ok", f"{loaded}.") if loaded else ("warning", "None is loaded. Name their files in VIDIMA_FLOWS.")
    for problem in (*load_problems().values(), *filter(None, map(refusal_of, flows()))):
        yield "failed", problem
    lacking: Counter[str] = Counter()
    for fingerprint, count in Thread.objects.filter(status__in=LIVE).values_list("definition").annotate(Count("id")):
        if code_for(fingerprint) is None:
            old = Definition.objects.get(pk=fingerprint)
            lacking[f"{old.flow} v{old.version}"] += count
    for version, count in lacking.items():
        yield "failed", f"{version} has unfinished threads ({count:,}), and VIDIMA_FLOWS lacks it."


def _broker() -> Notes:
    app = celery_app()
    url = app.conf.broker_write_url
    if isinstance(url, str) and "@" in url and not re.match(r"[\w+]+://", url):
        raise Refused(BAD_BROKER_URL)  # Celery would take the password for a part of the host's name
    try:
        broker = app.connection_for_write()
    except (KeyError, TypeError, ValueError):  # an unknown scheme or option
        raise Refused(BAD_BROKER_URL) from None
    with broker:
        address = broker.as_uri()  # without its password
        try:
            broker.ensure_connection(max_retries=0)
        except Exception as error:  # each transport has errors of its own
            raise Refused(f"{address} does not answer this machine: {error}") from error
    yield "ok", f"{address} answers."


def _processes() -> Notes:
    for check in check_health():
        if check.name == "database":
            continue  # reported with the marks
        # The broker was checked above, so report it here only if the processes cannot reach it.
        if check.state == State.DOWN or check.name != "broker":
            yield "ok" if check.is_up else "failed", f"{check.finding}. {check.advice}".strip()


def _providers() -> Notes:
    for outage in current_outages():
        yield "warning", f"{outage.finding}. {outage.advice}"


def _webhooks() -> Notes:
    if failed := Message.objects.filter(standing=Message.Standing.FAILED).count():
        yield "warning", f"Messages were given up ({failed:,}). An admin can send them again from the Webhooks page."
