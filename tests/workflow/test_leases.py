"""What renewing leases costs the database. `recovery/test_slow_workers.py` shows that they are renewed."""

import threading
import time
from uuid import uuid4

import pytest
from django.db import connection

from tests.servers import wait_until
from tests.workflow.machine.test_limits import ONE, holding, paying
from workflow.leases import keeper
from workflow.store import limits


@pytest.mark.postgres
def test_renewals_share_a_connection_until_nothing_is_left_to_renew(transactional_db, configure, monkeypatch):
    used = []
    monkeypatch.setattr(limits, "renew", lambda **_: used.append(connection.connection))
    configure(lease_seconds=0.2)
    with keeper.driving(uuid4(), "worker"):
        # A stall can end one connection, since it may be idle in a transaction for no longer than a lease.
        wait_until(lambda: len(used) >= 3 and used[-1] is used[-2] is used[-3], "three renewals on one connection")
    wait_until(lambda: used[-1].closed, "the connection to close")


def test_a_job_that_has_just_begun_needs_no_renewal(db, slow_clock):
    job, before = holding(paying(ONE)).job, time.monotonic()
    with keeper.driving(job.thread_id, job.worker):
        claimed = time.monotonic()
        with keeper.keeping(job, busy=threading.Lock(), on_stuck=None):
            assert keeper.held_since(before) == ({}, [])
            assert keeper.held_since(claimed) == ({job.worker: job.thread_id}, [job.holder])
