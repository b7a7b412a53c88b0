"""Steps with their calls."""

from collections import defaultdict

from workflow.models import Call, Step, Thread


def with_calls(thread: Thread, steps: list[Step]) -> list[tuple[Step, list[Call]]]:
    calls = defaultdict(list)
    for call in thread.calls.filter(step__in=[step.number for step in steps]).order_by("number"):
        calls[call.step].append(call)
    return [(step, calls[step.number]) for step in steps]
