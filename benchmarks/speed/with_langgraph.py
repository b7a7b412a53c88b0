import os
import uuid
from typing import Annotated, TypedDict

from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.graph import END, START, StateGraph
from psycopg.rows import dict_row
from psycopg_pool import ConnectionPool

from benchmarks.speed.contender import PEER_THREADS, fresh_text, serve, slow_call, timed


def extend(lines, writes):
    return [*lines, *(line for write in writes for line in write)]


def compiled(field, annotation, value):
    graph = StateGraph(TypedDict("Work", {"left": int, field: annotation}))
    graph.add_node("step", lambda state: {"left": state["left"] - 1, field: value()})
    graph.add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["left"] else END)
    return graph.compile(checkpointer=saver)


def run_thread(kind, steps):
    config = {"configurable": {"thread_id": str(uuid.uuid4())}, "recursion_limit": steps + 10}
    assert graphs[kind].invoke({"left": steps}, config, durability="sync")["left"] == 0


settings = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
saver = PostgresSaver(ConnectionPool(os.environ["DATABASE_URL"], min_size=PEER_THREADS, kwargs=settings, open=True))
saver.setup()
# The delta channel stores each addition once, where a plain reducer stores the whole list at every step.
lines = DeltaChannel(extend, snapshot_frequency=1000)
graphs = {
    "replace": compiled("text", str, fresh_text),
    "call": compiled("text", str, slow_call),
    "append": compiled("lines", Annotated[list, lines], lambda: [fresh_text()]),
}
serve(run=timed(run_thread))
