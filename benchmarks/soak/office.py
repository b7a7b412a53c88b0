"""What people do in the soak: they start, decide, edit, move, cancel and reconcile, and try again after an outage."""

import json
import math
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

import httpx2
import psutil
from django.db import InterfaceError, OperationalError, connection
from django.db.models import Count
from django.utils import timezone

import vidima
from benchmarks.soak import flows
from benchmarks.soak.flows import LEDGER
from benchmarks.soak.saboteur import pid_of
from review import actions
from review.accounts.actions import add_account
from review.evidence import content_of
from review.models import Alarm, LateResult, ReviewRequest, UnknownOutcome
from review.reconcile.actions import Overtaken, settle
from vidima.tokens import make_token
from workflow.definition.stored_json import plain
from workflow.errors import Refused
from workflow.machine.decisions import NotOpen
from workflow.machine.enums import LIVE, Actor
from workflow.machine.items import ItemChanges
from workflow.models import Permit, Step, Thread, ThreadMessage
from workflow.moves import Mover
from workflow.store.sql import query

CLERKS = 4
RETRY_SECONDS = 0.2
SILENCE = timedelta(seconds=20)  # after which an admin kills a process that may still send an effect
OUTAGES = (OperationalError, InterfaceError, httpx2.TransportError)
SIGNED = {"authenticated": "soak"}

LIVE_THREADS = f"SELECT id FROM vidima_workflow_thread WHERE status IN {tuple(map(str, LIVE))}"
OPEN_REQUESTS = "SELECT id, thread_id FROM vidima_review_reviewrequest WHERE status = 'open'"
UNKNOWN_OUTCOMES = "SELECT id FROM vidima_review_unknownoutcome WHERE settled_at IS NULL AND probe <> 'asked'"
BUSY_BRANCHES = (
    "SELECT COUNT(*) FROM vidima_workflow_branch WHERE phase = 'running' OR phase = 'ready' AND due_at <= %s"
)


class Office:
    def __init__(self, saboteur):
        self._saboteur = saboteur
        self._person = add_account("soak", None, ["operator", "reviewer", "admin"], by=Actor.command())
        token = make_token(self._person, by=Actor.command()).secret
        self._web = httpx2.Client(
            base_url=f"http://localhost:{saboteur.web_port}/api/v1",
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )
        self._clerks, self._closing = ThreadPoolExecutor(CLERKS), threading.Event()
        self._jobs, self._live, self._interruptions, self._reasons = {}, {}, {}, {}
        self.orders, self.endings, self.errors = [], {}, []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._clerks.shutdown(cancel_futures=True)
        self._web.close()

    @property
    def open_orders(self):
        return len(self.orders) - len(self.endings)

    def start(self, order):
        self.orders.append(order)
        self._assign(self._start, order)

    def look(self):
        """Note the threads that have ended, and give what waits for a person to the clerks. Returns the backlog."""
        self._jobs = {key: job for key, job in self._jobs.items() if not job.done()}
        for thread_id, (order, at) in list(self._interruptions.items()):
            if at <= time.monotonic():
                del self._interruptions[thread_id]
                self._assign(self._cancel, order, thread_id)
        try:
            # In plain SQL, since this runs several times a second.
            ended = set(self._live) - {_uuid(thread_id) for (thread_id,) in query(LIVE_THREADS)}
            threads = Thread.objects.filter(id__in=ended).values_list("id", "status", "reason") if ended else ()
            for thread_id, status, reason in threads:
                number = self._live.pop(thread_id).number
                self.endings[number], self._reasons[number] = status, reason
            for request_id, thread_id in query(OPEN_REQUESTS):
                if (order := self._live.get(_uuid(thread_id))) and order.decision != "interrupt":
                    self._assign(self._answer, order, _uuid(request_id))
            for (doubt_id,) in query(UNKNOWN_OUTCOMES):
                self._assign(self._reconcile, _uuid(doubt_id))
            [(busy,)] = query(BUSY_BRANCHES, connection.ops.adapt_datetimefield_value(timezone.now()))
            return len(self._jobs) + busy
        except OUTAGES:
            connection.close()
            return math.inf

    def figures(self):
        answers = Counter(dict(UnknownOutcome.objects.values_list("answer").annotate(Count("id")).order_by()))
        return {
            "child threads": Thread.objects.exclude(parent_id=None).count(),
            "steps": Step.objects.count(),
            "attempts taken from a worker": Step.objects.filter(taken_away=True).count(),
            "late results of effects": LateResult.objects.count(),
            "unknown outcomes settled by a probe": answers["probe"],
            "unknown outcomes that an admin found in the ledger": answers["happened"],
            "unknown outcomes that an admin ran again": answers["run_again"],
        }

    def checks(self):
        """Of Vidima's own records. Each lists its offenders."""
        stuck = Thread.objects.filter(status__in=LIVE)
        started = Thread.objects.filter(parent_id=None).count()
        return {
            "threads left stuck": list(stuck.values_list("id", "flow", "status", "reason")),
            "orders that did not end as planned": [
                (order, self.endings.get(order.number), self._reasons.get(order.number))
                for order in self.orders
                if self.endings.get(order.number) != order.ending
            ],
            "threads lost, or started twice": list(range(abs(started - len(self.orders)))),
            "requests or unknown outcomes left open": [
                *ReviewRequest.objects.waiting().values_list("thread_id", "gate"),
                *UnknownOutcome.objects.waiting().values_list("thread_id", "node"),
            ],
            "permits or messages left behind": leftovers(),
            "alarms": list(Alarm.objects.values_list("doubt__thread_id", flat=True)),
            "errors that people met, other than outages": self.errors,
        }

    def _assign(self, action, *arguments):
        if (key := (action, *arguments)) not in self._jobs:
            self._jobs[key] = self._clerks.submit(self._persist, action, arguments)

    def _persist(self, action, arguments):
        while not self._closing.is_set():
            try:
                return action(*arguments)
            except OUTAGES:
                connection.close()
            except Exception:
                traceback.print_exc()
                self.errors.append(traceback.format_exc())
                connection.close()
            self._closing.wait(RETRY_SECONDS)
        return None

    def _call(self, method, path, *, may_conflict=False, **options):
        response = self._web.request(method, path, **options)
        if response.status_code == 503:
            raise OperationalError
        assert response.is_success or (may_conflict and response.status_code == 409), (path, response.text[:500])
        return response.json()

    def _start(self, order):
        values, key = {"number": order.number, "vendor": order.vendor, "cents": order.cents}, f"order-{order.number}"
        # The API starts a flow's newest version, and a contract begins on its first.
        if order.by_web and order.flow != "contract":
            body = {"flow": order.flow, "input": values}
            with_file = {"data": {"body": json.dumps(body)}, "files": {"scan": ("scan.bin", order.scan)}}
            content = with_file if order.flow == "invoice" else {"json": body}
            thread_id = self._call("POST", "/threads", headers={"Idempotency-Key": key}, **content)["id"]
        else:
            if order.flow == "invoice":
                values["scan"] = vidima.Attachment.of(order.scan, "application/octet-stream", name="scan.bin")
            thread_id = vidima.start(getattr(flows, order.flow), values, key=key)
        self._live[UUID(thread_id)] = order
        if order.decision == "interrupt":
            self._interruptions[thread_id] = order, time.monotonic() + order.delay

    def _cancel(self, order, thread_id):
        if order.by_web:
            self._call("POST", f"/threads/{thread_id}/cancel", json={}, may_conflict=True)
            return
        try:
            vidima.cancel(str(thread_id))
        except Refused:
            if Thread.objects.get(id=thread_id).ending != "cancelled":  # as an earlier try may have left it
                raise

    def _answer(self, order, request_id):
        """It may be called again for the same request, since a fault can hide that an answer was recorded."""
        request = ReviewRequest.objects.select_related("thread").get(id=request_id)
        if not request.is_open:
            return
        if order.decision == "cancel":
            self._cancel(order, request.thread_id)
        elif order.decision == "move" and request.thread.version == 1:
            by = Actor.of(self._person)
            report = Mover("contract", 1).move([request.thread_id], by=by, reason="A fee was added.", **SIGNED)
            assert not report.left, report
        elif order.decision == "reject":
            self._decide(order, request, "rejected", ItemChanges())
        else:
            self._approve_or_edit(order, request)

    def _approve_or_edit(self, order, request):
        """The ledger gets what the person was shown, before Vidima gets the approval."""
        subject, inputs = self._read(order, request)
        items = ItemChanges()
        if order.flow == "invoice":
            lines = [line["cents"] for line in subject]
            if order.decision == "edit":
                items, lines = ItemChanges([1], {0: {"cents": order.edited_cents}}), [order.edited_cents, *lines[2:]]
            approved = {"sha256": inputs["scan"]["sha256"], "lines": lines}
        else:
            approved = {"vendor": inputs["vendor"], **subject.get("arguments", subject)}
            if order.decision == "edit" and approved["cents"] != order.edited_cents:
                change = {"cents": order.edited_cents}
                edited = subject | ({"arguments": change} if "arguments" in subject else change)
                digest = request.manifest_digest
                with suppress(NotOpen):
                    actions.edit(request, by=self._person, subject=edited, manifest_digest=digest, **SIGNED)
                return
        LEDGER.write("approval", order=order.number, values=approved)
        self._decide(order, request, "approved", items)

    def _read(self, order, request):
        if order.by_web:
            shown = self._call("GET", f"/requests/{request.id}")
            return shown["subject"], shown["inputs"]
        content = content_of(request)
        return plain(content.subject.value), {name: plain(value) for name, value in content.inputs}

    def _decide(self, order, request, outcome, items):
        answer = {"outcome": outcome, "manifest_digest": request.manifest_digest, "comment": "As planned."}
        if order.by_web:
            answer |= {"reject_items": items.rejected, "edit_items": items.edited}
            self._call("POST", f"/requests/{request.id}/decisions", json=answer, may_conflict=True)
        else:
            with suppress(NotOpen):
                actions.decide(request, by=self._person, items=items, **answer, **SIGNED)

    def _reconcile(self, doubt_id):
        """As an admin should: an effect runs again only if the ledger lacks it once no process can still send it."""
        doubt = UnknownOutcome.objects.get(id=doubt_id)
        here = {"thread_id": doubt.thread_id, "place": doubt.place}
        reported = list(LateResult.objects.filter(**here).values_list("step", flat=True))
        lost = Step.objects.filter(taken_away=True, **here).exclude(number__in=reported)
        silent = [pid_of(step.worker) for step in lost if _is_alive(pid_of(step.worker), since=step.started_at)]
        happened = LEDGER.has(doubt.key)
        if silent and not happened:
            for pid in silent if timezone.now() > doubt.opened_at + SILENCE else ():
                self._saboteur.kill_in_pool(pid)
            return
        answer = {"answer": "happened" if happened else "run_again", "reason": "By the ledger.", "acknowledged": True}
        output = {"tool_result": "Paid."} if doubt.node == "clerk.pay_back" else None
        with suppress(Overtaken):
            settle(doubt, by=self._person, output=output, late_results_seen=len(reported), **answer, **SIGNED)


def leftovers():
    return [*Permit.objects.values_list("thread_id", "name", "status"), *ThreadMessage.objects.values_list("sender")]


def _uuid(value):
    """SQLite gives text."""
    return UUID(str(value))


def _is_alive(pid, *, since):
    try:
        process = psutil.Process(pid)
        # A process that began after the step has just been given the same id. The system's times are good to a second.
        return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < since.timestamp() + 2
    except psutil.NoSuchProcess:
        return False
