"""What people do in the soak: start, approve and reconcile threads. Also compares the records with the ledger."""

from collections import Counter

import vidima
from review.accounts.actions import add_account
from review.actions import decide
from review.models import Alarm, LateResult, ReviewRequest, UnknownOutcome
from review.reconcile.actions import settle
from workflow.machine.enums import Actor
from workflow.models import Branch, Step, Thread


class Office:
    def __init__(self, ledger):
        self.ledger, self.started = ledger, set()
        self.person = add_account("soak", None, ["reviewer", "admin"], by=Actor.command())

    def start_up_to(self, total):
        self.started |= {vidima.start("soak", {"number": number}) for number in range(len(self.started), total)}

    def approve(self):
        for request in ReviewRequest.objects.waiting():
            digest = request.manifest_digest
            decide(request, by=self.person, outcome="approved", manifest_digest=digest, authenticated="soak")

    def is_at_work_or_done(self):
        """So that a fault hits running work, and the backlog stays small enough for the last fault to as well."""
        ready = Branch.objects.filter(phase="ready").count()
        return ready < 10 and (Branch.objects.filter(phase="running").exists() or not ready)

    def has_come_to_rest(self):
        self.approve()
        return not Thread.objects.filter(status__in=["running", "waiting_for_human_review"]).exists()

    def figures(self):
        return {
            "steps": Step.objects.count(),
            "attempts taken from a lost worker": Step.objects.filter(taken_away=True).count(),
            "late results of effects": LateResult.objects.count(),
            "unknown outcomes settled by a probe": UnknownOutcome.objects.filter(answer="probe").count(),
            "unknown outcomes left for an admin": UnknownOutcome.objects.waiting().count(),
        }

    def checks(self):
        """Before anyone reconciles. Each must be zero."""
        status = {str(id): status for id, status in Thread.objects.values_list("id", "status")}
        queued = {str(id) for id in UnknownOutcome.objects.waiting().values_list("thread_id", flat=True)}
        unknown = {str(id) for id in Step.objects.filter(status="unknown").values_list("thread_id", flat=True)}
        unfinished = {id for id in status if status[id] != "completed"}
        return {
            "threads paid twice": sum(count > 1 for count in self._payments().values()),
            "threads lost": len(self.started - status.keys()),
            "threads neither completed nor in the queue": len(unfinished - queued),
            "unknown outcomes not in the queue": len(unknown - queued),
            "completed threads that were not paid": len(status.keys() - unfinished - self._payments().keys()),
        }

    def reconcile(self):
        answers = Counter()
        for effect in UnknownOutcome.objects.waiting():
            answer = "happened" if self.ledger.payments(effect.key) else "run_again"
            answers[f"settled from the ledger as {answer}"] += 1
            seen = LateResult.objects.filter(thread_id=effect.thread_id, place=effect.place).count()
            settle(
                effect,
                by=self.person,
                authenticated="soak",
                answer=answer,
                reason="By the ledger.",
                acknowledged=True,
                late_results_seen=seen,
            )
        return answers

    def final_checks(self):
        payments, mail = self._payments(), Counter(each["ticket"] for each in self.ledger.mail())
        return {
            "in the end, threads not completed": Thread.objects.exclude(status="completed").count(),
            "in the end, threads without exactly one payment": sum(payments[id] != 1 for id in self.started),
            "in the end, threads without exactly one mail": sum(mail[id] != 1 for id in self.started),
            "alarms": Alarm.objects.count(),
        }

    def _payments(self):
        return Counter(payment["ticket"] for payment in self.ledger.payments())
