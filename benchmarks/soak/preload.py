"""What the fork server does once, so that no process that it starts has to: it sets Django up and loads the flows."""

import threading
from importlib import import_module
from pathlib import Path

import django
import pydantic_ai
from celery import signals
from django.urls import get_resolver

from benchmarks.soak.provider import Provider
from vidima import END, START, Agent, AgentState, Flow, Model, Price, Prompt, Replace
from vidima.testing import REAL, run_flow
from workflow.runtime.registry import flows, refuse_load_problems

MODULES = ("vidima.cli.servers", "vidima.processes.pool", "vidima.processes.setup", "vidima.processes.web")


class Question(AgentState):
    answer: Replace[str]


@signals.worker_init.connect
def _unshare_flag(**_):
    """The flag is in shared memory, and each worker must have its own."""
    worker = import_module("workflow.worker")
    worker.stopping = worker.Flag()


def warm_up_models():
    """A process's first model call builds schemas for about a second, so one agent takes a turn here."""
    with Provider(0, Path("never")) as provider:
        threading.Thread(target=provider.serve_forever, args=[0.01]).start()
        model = Model(
            "soak", base_url=f"http://127.0.0.1:{provider.server_port}/v1", price=Price(input="1", output="1")
        )
        assistant, flow, task = pydantic_ai.Agent(), Flow("warm-up", Question), Prompt("task", "1", version="1")
        assistant.tool_plain(name="pay_back")(lambda cents: "Paid.")
        agent = Agent(
            flow, "a", task, values=lambda _: {}, answer=Question.answer, model=model, pydantic_agent=assistant
        )
        flow.chain(START, agent.start)
        agent.then(END)
        try:
            assert run_flow(flow, {}, script={task: REAL}).status == "waiting_for_human_review"
        finally:
            provider.shutdown()


django.setup()
refuse_load_problems()
assert all(flow.graph for flow in flows()) and get_resolver().url_patterns
warm_up_models()
import_module("workflow.signals").run_deferred()
for name in MODULES:
    import_module(name)
