import argparse
import os
import resource
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

import psycopg

from benchmarks.speed import sides, slow_model
from tests.installation import CHECKOUT
from tests.servers import wait_until

# Kind, threads, steps, and whether they start at once.
REPLACE, APPEND = ("replace", 20, 20), ("append", 3, 200)
LONG, CROWD = ("append", 1, 2000), ("replace", 200, 10, True)
WORK = {"20 steps that replace": REPLACE, "200 steps that append": APPEND, "200 threads at once, 10 steps each": CROWD}
CALLS, CALL_SECONDS = 3, 2
LIMIT = "The database's limit"


def rates(contenders, work, rounds):
    """Steps a second in each round. The contenders take turns, after one round that warms them up."""
    found = {name: [] for name in contenders}
    with ExitStack() as stack:
        rests = {name: stack.enter_context(ExitStack()) for name in contenders}
        for _ in range(rounds + 1):
            for name, side in contenders.items():
                rests[name].close()
                found[name].append(work[1] * work[2] / side.seconds(*work))
                rests[name].enter_context(side.resting())
    return {name: each[1:] for name, each in found.items()}


def spread(values, form=",.0f"):
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def report(title, found):
    print(f"\n{title}, steps a second")
    for name, values in found.items():
        print(f"  {name:<28}{spread(values)}")
    own = [name for name in found if name.startswith("Vidima")]
    for ours, theirs in product(own, (name for name in found if name not in own)):
        # Round by round, since a shared machine's speed drifts.
        ratios = [mine / other for mine, other in zip(found[ours], found[theirs], strict=True)]
        print(f"  {ours} / {theirs}: {spread(ratios, '.0%' if theirs == LIMIT else '.2f')}", flush=True)


def all_contenders(stack, server, options):
    python = sides.peers_python(options.peers)
    return {
        "Vidima": sides.vidima(stack, server),
        "LangGraph": sides.peer(stack, server, python, "with_langgraph"),
        "DBOS": sides.peer(stack, server, python, "with_dbos"),
        LIMIT: sides.peer(stack, server, python, "with_floor"),
    }


def against_peers(stack, server, options):
    contenders = all_contenders(stack, server, options)
    for title, work in WORK.items():
        report(title, rates(contenders, work, options.rounds))


def step_costs(stack, server, options):
    contenders = all_contenders(stack, server, options)
    ours = contenders["Vidima"]
    rates(contenders, REPLACE, rounds=0)
    print("\nEach step that appends 1 KiB")
    for name, side in contenders.items():
        account_for(name, side, "append")
    account_for("Vidima, giving a reason", ours, "explain")

    pairs = [(ours.seconds(*LONG) / 2000, ours.seconds("append", 10, 200) / 2000) for _ in range(options.rounds)]
    print(f"\nTime a step, 2,000 steps against 200: {spread([long / short for long, short in pairs], '.2f')}x")


def account_for(name, side, kind, threads=30, steps=200):
    stored, cpu = side.stored_bytes(), side.cpu_seconds()
    seconds = side.seconds(kind, threads, steps)
    spent = [seconds, *(after - before for after, before in zip(side.cpu_seconds(), cpu, strict=True))]
    if side.site:
        wait_until(lambda: not side.site.query("SELECT 1 FROM vidima_workflow_unsealed"), "the sealer")
    wall, python, postgres = (1000 * each / (threads * steps) for each in spent)
    kib = (side.stored_bytes() - stored) / (threads * steps) / 1024
    print(f"  {name:<26}{kib:.2f} KiB; {wall:.2f} ms, with {python:.2f} of CPU in Python, {postgres:.2f} in PostgreSQL")


def approvals(stack, server, options):
    for name, url in (("Redis", server), ("embedded", None)):
        with ExitStack() as inner:
            side = sides.vidima(inner, url)
            step = 1 / median(rates({name: side}, REPLACE, options.rounds)[name])
            delays = [side.ask("approve") * 1000 for _ in range(4 * options.rounds + 2)][2:]
            print(
                f"\nApproval to effect, {name}: {spread(delays, '.1f')} ms, or {median(delays) / 1000 / step:.0f} steps"
            )
            print(f"  A step takes {step * 1000:.2f} ms. Idle, `vidima up` uses {idle_share(side.up):.1%} of a core.")


def idle_share(up, seconds=20):
    time.sleep(5)
    family = up.family()

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in family)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def slow_calls(stack, server, options, threads, with_sdk):
    python, url = sides.peers_python(options.peers), slow_model.start(CALL_SECONDS)
    model = {"VIDIMA_MODEL": "slow", "VIDIMA_MODEL_URL": url, "VIDIMA_MODEL_PRICE": "1,1"}
    contenders = {
        "Vidima": (sides.vidima(stack, server, SLOW_URL=url), "call"),
        "DBOS": (sides.peer(stack, server, python, "with_dbos", SLOW_URL=url), "call"),
        "LangGraph": (sides.peer(stack, server, python, "with_langgraph", SLOW_URL=url), "call"),
    }
    if with_sdk:
        contenders["Vidima, with a model's SDK"] = sides.vidima(stack, server, **model), "ask"
    found, connections, memory = ({name: [] for name in contenders} for _ in range(3))
    for side, kind in contenders.values():
        side.seconds(kind, 20, 1, True)
    with ExitStack() as resting, ThreadPoolExecutor(1) as background:
        rests = {name: resting.enter_context(ExitStack()) for name in contenders}
        for _, (name, (side, kind)) in product(range(options.rounds), contenders.items()):
            rests[name].close()
            run = background.submit(side.seconds, kind, threads, CALLS, True)
            while not wait([run], timeout=1).done:
                connections[name].append(side.connections())
                memory[name].append(side.memory_mib())
            found[name].append(threads * CALLS / run.result())
            rests[name].enter_context(side.resting())
            most = f"at most {max(connections[name])} connections and {max(memory[name]):,.0f} MiB"
            print(f"  {name:<28}{found[name][-1]:,.0f} calls a second; {most}", flush=True)
    report(f"{threads:,} threads of {CALLS} calls of {CALL_SECONDS} s, at best {threads / CALL_SECONDS:,.0f}", found)


def embedded_calls(stack, server, options, threads=300):
    side = sides.vidima(stack, None, SLOW_URL=slow_model.start(CALL_SECONDS))
    found = rates({"Vidima, embedded": side}, ("call", threads, CALLS, True), options.rounds)
    report(f"{threads:,} threads of {CALLS} calls of {CALL_SECONDS} s", found)


def with_many_waiting(stack, server, options):
    contenders = {"Vidima": sides.vidima(stack, server), "with 100,000 waiting": sides.vidima(stack, server)}
    empty, crowded = contenders.values()
    assert crowded.ask("crowd", threads=100_000) > 100_000
    for title, work in WORK.items():
        report(title, rates(contenders, work, options.rounds))
    delays = [(empty.ask("approve"), crowded.ask("approve")) for _ in range(4 * options.rounds)]
    ratio = median(many for _, many in delays) / median(none for none, _ in delays)
    print(f"\nApproval to effect takes {ratio:.2f}x as long")


PARTS = {
    "peers": against_peers,
    "costs": step_costs,
    "approvals": approvals,
    "calls": partial(slow_calls, threads=300, with_sdk=True),
    "embedded-calls": embedded_calls,
    "many-calls": partial(slow_calls, threads=3000, with_sdk=False),
    "waiting": with_many_waiting,
}

parser = argparse.ArgumentParser(description="DATABASE_URL names a PostgreSQL server that allows 200 connections.")
parser.add_argument("--only", choices=PARTS, action="append")
parser.add_argument("--rounds", type=int, default=9)
parser.add_argument("--peers", type=Path, default=CHECKOUT / ".venv-peers", help="where the peers' environment is made")
options = parser.parse_args()
if not (server := os.environ.get("DATABASE_URL")):
    parser.error("set DATABASE_URL")
with psycopg.connect(server) as database:
    if any(database.execute(f"SHOW {name}").fetchone() != ("on",) for name in ("fsync", "synchronous_commit")):
        parser.error("the server must have fsync and synchronous_commit on")
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)  # a socket a call
for part in options.only or PARTS:
    with ExitStack() as stack:
        PARTS[part](stack, server, options)
