"""The floor: one committed insert a step, and nothing else."""

import os

import psycopg
from psycopg_pool import ConnectionPool

from benchmarks.speed.contender import PEER_THREADS, fresh_text, serve, timed

pool = ConnectionPool(os.environ["DATABASE_URL"], min_size=PEER_THREADS, kwargs={"autocommit": True}, open=True)


def run_thread(kind, steps):
    with pool.connection() as database:
        for _ in range(steps):
            database.execute("INSERT INTO steps (output) VALUES (%s)", [fresh_text()])


with psycopg.connect(os.environ["DATABASE_URL"]) as setup:
    setup.execute("CREATE TABLE IF NOT EXISTS steps (id bigserial PRIMARY KEY, output text)")
serve(run=timed(run_thread))
