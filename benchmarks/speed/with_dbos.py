import os

from dbos import DBOS

from benchmarks.speed.contender import fresh_text, serve, slow_call, timed

DBOS(config={"name": "speed", "system_database_url": os.environ["DATABASE_URL"], "log_level": "ERROR"})


@DBOS.step()
def step():
    return fresh_text()


@DBOS.step()
def call():
    return slow_call()


@DBOS.workflow()
def run_thread(kind, steps):
    lines = []
    for _ in range(steps):
        if kind == "replace":
            lines.clear()
        lines.append(call() if kind == "call" else step())
    return len(lines)


DBOS.launch()
serve(run=timed(run_thread))
DBOS.destroy()
