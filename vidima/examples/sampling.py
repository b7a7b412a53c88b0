"""Starts sample threads, and answers some as a reviewer would, so that the demo opens on work in every state."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from django.contrib.auth.models import User

import vidima
from review.actions import decide
from review.models import ReviewRequest
from workflow.machine.enums import Outcome, Status
from workflow.models import Thread

PATIENCE_SECONDS = 60


@dataclass(frozen=True)
class Sample:
    key: str
    values: Mapping[str, object]
    outcome: Outcome | None = None  # the answer to its first request; without one it is left for the visitor
    comment: str = ""
    budget: vidima.Budget | None = None


def play(flow: str, samples: Sequence[Sample], accounts: Mapping[str, str]) -> None:
    threads = [
        vidima.start(flow, sample.values, key=f"sample:{sample.key}", by=accounts["operator"], budget=sample.budget)
        for sample in samples
    ]
    _wait_for(threads)
    reviewer = User.objects.get(username=accounts["reviewer"])
    for sample, thread in zip(samples, threads, strict=True):
        request = ReviewRequest.objects.filter(thread_id=thread).order_by("seq").first()
        if sample.outcome and request and request.is_open:
            decide(
                request,
                by=reviewer,
                outcome=sample.outcome,
                manifest_digest=request.manifest_digest,
                comment=sample.comment,
                authenticated="demo",  # nobody signed in, and the signed statement must not say that they did
            )
    _wait_for(threads)


def _wait_for(threads: Sequence[str]) -> None:
    """Gives up quietly: behind a slow model, a sample that is still running is no reason to stop the demo."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while Thread.objects.filter(id__in=threads, status=Status.RUNNING).exists() and time.monotonic() < deadline:
        time.sleep(0.1)
