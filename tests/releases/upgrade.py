"""Upgrade a home from `homes/`, and use it. This runs in a process of its own, since a process has one database."""

import gzip
import json
import multiprocessing
import os
import signal
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from django.db import connection, connections, migrations
from django.db.migrations.recorder import MigrationRecorder
from django.test import Client

from audit.models import EvalCase, EvalRun
from review.accounts.actions import named
from review.actions import decide
from review.models import ReviewRequest, UnknownOutcome
from review.reconcile.actions import settle
from tests.harness import pass_time, work
from tests.releases.acts import command
from tests.releases.resume import holds, missing_columns
from vidima.models import Webhook
from vidima.webhooks.delivery import decrypted
from workflow.models import Batch, Step
from workflow.store import clock

REFUNDED = ["pay 45.50", "notify"]
EFFECTS = {
    "edited": ["pay 40.00", "notify"],
    "map_at_gates": ["pay 1.10", "pay 2.20", "pay 3.30", "close after pay 1.10, pay 2.20, pay 3.30"],
    **{name: ["open for Zoë with passport and 120.00"] for name in ("in_fork", "unread_value")},
    **{f"agent_{name}": ["repay 12.50"] for name in ("completed", "at_approval", "between_turns", "dead_in_turn")},
    **{name: [] for name in ("rejected", "cancelled", "sent_to_fail")},
}
ENDINGS = {"cancelled": "cancelled", "sent_to_fail": "failed"}
PAGES = ["/", "/flows/", "/failures/", "/batches/", "/review/", "/reconcile/", "/evals/", "/tokens/", "/webhooks/"]
AUDIT_PAGES = ["", "paths/", "costs/", "integrity/", "retention/"]
THREAD_PAGES = ["/threads/{}/", "/audit/threads/{}/"]
RECORD_PAGES = ["/audit/threads/{}/cost/", "/audit/records/{}/"]
SAMPLE = ["edited", "erased", "dead_after_effect", "backing_off", "map_at_gates", "in_fork", "agent_between_turns"]


class Home:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.facts = json.loads(gzip.decompress((self.folder / "facts.json.gz").read_bytes()))
        self.ids = {name: thread["id"] for name, thread in self.facts["threads"].items()}
        self.api = Client(headers={"Host": "localhost", "Authorization": f"Bearer {self.facts['token']}"})
        # Idempotency keys expire, so the upgrade takes place an hour after the home was made.
        clock.shift = datetime.fromisoformat(self.facts["made_at"]) + timedelta(hours=1) - datetime.now(UTC)

    def show(self, name):
        return json.loads(command("show", self.ids[name], "--json"))

    def verify(self, *arguments):
        assert "verifies" in command("verify", *arguments, "--key", self.folder / "public.pem")

    def verify_database(self):
        self.verify("--checkpoint", self.folder / "log.checkpoint")

    def check_unchanged(self):
        assert not (missing := list(missing_columns())), f"No migration adds {missing}."
        self.verify_database()
        for name, then in self.facts["threads"].items():
            assert holds(now := self.show(name), then), f"{name} was {then}\nand is {now}"
        assert [self.show(name)["outcome"] for name in ("completed", "rejected")] == ["approved", "rejected"]
        assert [value["value"] for value in self.show("unread_value")["unread"]] == ["120.00"]
        assert self.ids["in_fork"] in command("list", "--search", "zoe")
        assert decrypted(Webhook.objects.get().secret) == self.facts["webhook_secret"]

        # Each key that was used under the release still finds its thread.
        values = {"text": self.facts["threads"]["at_gate"]["state"]["text"]}
        assert (
            command("start", "refunds", "--input", json.dumps(values), "--key", "claim-1").strip()
            == self.ids["at_gate"]
        )
        body, key = {"flow": "refunds", "input": values}, {"Idempotency-Key": "shop-1"}
        again = self.api.post("/api/v1/threads", body, content_type="application/json", headers=key)
        assert again.json()["id"] == self.ids["from_api"]
        command("send", self.ids["unread_value"], "deposit", "--value", '"120.00"', "--key", "bank-1")
        assert len(self.show("unread_value")["unread"]) == 1

    def open_pages(self, names):
        browser = Client(headers={"Host": "localhost"})
        browser.force_login(named("cy"))
        ids = [self.ids[name] for name in names]
        steps = Step.objects.filter(thread_id__in=[self.ids[name] for name in ("backing_off", "agent_between_turns")])
        for path in [
            *PAGES,
            *(f"/audit/{page}" for page in AUDIT_PAGES),
            *(page.format(thread) for page in THREAD_PAGES for thread in ids),
            *(page.format(self.ids[name]) for page in RECORD_PAGES for name in SAMPLE),
            *(f"/threads/{step.thread_id}/steps/{step.number}/" for step in steps),
            *(f"/review/{request.id}/" for request in ReviewRequest.objects.filter(thread_id__in=ids)),
            *(f"/reconcile/{effect.id}/" for effect in UnknownOutcome.objects.all()),
            *(f"/evals/cases/{case.id}/" for case in EvalCase.objects.all()),
            *(f"/evals/runs/{run.id}/" for run in EvalRun.objects.all()),
            f"/batches/{Batch.objects.get().id}/",
            f"/webhooks/{Webhook.objects.get().id}/",
        ]:
            assert browser.get(path).status_code == 200, path

    def finish(self):
        command("retry", self.ids["failed"], "--reason", "It is unlocked.")
        command("send", self.ids["in_fork"], "deposit", "--value", '"120.00"')
        for name in ("in_fork", "unread_value"):
            command("send", self.ids[name], "document", "--value", '"passport"')
        pass_time(hours=1)
        work()

        happened = {"answer": "happened", "output": {"receipt": "pay 45.50"}}
        answers = {"reconciling": {}, "dead_before_effect": {}, "dead_after_effect": happened}
        assert UnknownOutcome.objects.count() == len(answers)
        for name, answer in answers.items():
            answer = {"answer": "run_again", "reason": "Asked the bank.", "acknowledged": True} | answer
            effect = UnknownOutcome.objects.get(thread_id=self.ids[name])
            settle(effect, by=named("cy"), authenticated="password", **answer)

        # One approval is enough for each, since Ada's vote under the release counts towards the quorum of two.
        for request in list(ReviewRequest.objects.waiting()):
            digest = request.manifest.digest
            decide(request, by=named("cy"), authenticated="password", outcome="approved", manifest_digest=digest)
        work()

    def check_finished(self):
        ledger = [line.split("\t") for line in Path(os.environ["VIDIMA_HOME"], "ledger.txt").read_text().splitlines()]
        for name, then in self.facts["threads"].items():
            now = self.show(name)
            assert now["status"] == ENDINGS.get(name, "completed"), (name, now)
            effects = [what for thread, _, what in ledger if thread == now["id"]]
            assert Counter(effects) == Counter(EFFECTS.get(name, REFUNDED)), (name, effects)
            done = [step for step in then["steps"] if step["status"] == "completed"]
            assert all(any(holds(step, old) for step in now["steps"]) for old in done), name
            if now["flow"] == "refunds" and name != "erased":
                sources = [passage["source"] for passage in now["state"]["passages"]]
                assert (sources, now["state"]["searches"]) == (["help/cards", "help/fees", "help/limits"], 3), name
            if now["flow"] == "disputes":
                assert now["state"]["answer"] == self.facts["threads"]["agent_completed"]["state"]["answer"], name


def upgrade_and_finish(folder):
    home = Home(folder)
    command("migrate")
    home.check_unchanged()
    for bundle in home.folder.glob("*.zip"):
        home.verify(bundle)
    home.open_pages(home.ids)
    for name, then in home.facts["threads"].items():
        assert holds(home.api.get(f"/api/v1/threads/{then['id']}").json(), then), name

    home.finish()
    home.check_finished()
    home.open_pages(["dead_after_effect", "agent_between_turns"])
    command("replay", *(thread for name, thread in home.ids.items() if name != "erased"))
    for flow in ("refunds", "disputes"):
        command("eval", flow)
    command("erase", home.ids["agent_dead_in_turn"], "--reason", "The customer asked.")
    command("checkpoint")
    home.verify_database()
    for name in [*SAMPLE, "one_vote", "dead_in_map", "agent_at_approval", "agent_dead_in_turn"]:
        command("export", home.ids[name], "--out", f"{name}.zip")
        home.verify(f"{name}.zip")


class Killer:
    """Kills its process, at each data migration's first write, and between a migration's commit and its record."""

    def __init__(self):
        self.log = Path("interruptions.txt")
        self.log.touch()

    def die_once(self, point):
        if point not in self.log.read_text().splitlines():
            with self.log.open("a") as file:
                print(point, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def migrate(self):
        run, record = migrations.RunPython.database_forwards, MigrationRecorder.record_applied

        def run_until_write(operation, *arguments):
            def execute(send, sql, *more):
                result = send(sql, *more)
                if sql.lstrip().upper().startswith(("INSERT", "UPDATE", "DELETE")):
                    self.die_once(f"writing in {operation.code.__module__}.{operation.code.__name__}")
                return result

            with connection.execute_wrapper(execute):
                run(operation, *arguments)

        def record_late(recorder, app, name):
            if not connection.in_atomic_block:
                self.die_once(f"recording {app}.{name}")
            record(recorder, app, name)

        with (
            patch.object(migrations.RunPython, "database_forwards", run_until_write),
            patch.object(MigrationRecorder, "record_applied", record_late),
        ):
            command("migrate")


def interrupt_and_upgrade(folder):
    home, killer, status = Home(folder), Killer(), -signal.SIGKILL
    connections.close_all()
    while status == -signal.SIGKILL:
        process = multiprocessing.get_context("fork").Process(target=killer.migrate)
        process.start()
        process.join()
        status = process.exitcode
    points = killer.log.read_text()
    assert status == 0 and "writing in" in points and "recording" in points, points
    home.check_unchanged()
