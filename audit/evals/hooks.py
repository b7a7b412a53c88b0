"""What evals add to the engine and to other apps' pages."""

from audit.evals import case_pages, erasure
from workflow.rules.words import Kind
from workflow.signals import announced
from workflow.web import navigation, slots


def install() -> None:
    announced.connect(erasure.erase_copies, sender=Kind.THREAD_ERASED)
    navigation.add(navigation.Entry("Evals", "vidima_evals:runs", "check", order=50))
    slots.thread_actions.add("vidima/evals/thread_action.html", case_pages.thread_action, order=60)
