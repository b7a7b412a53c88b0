"""Makes a worker's checks frequent, and its slots few. Files in the working directory give it faults."""

from pathlib import Path

from kombu.transport import virtual

from tests.workflow.recovery.flows import erp
from vidima.celery import app
from vidima.processes import pool, watchdog, worker
from workflow import health

watchdog.EVERY_SECONDS = health.EVERY_SECONDS = 0.2
worker.SLOTS["mixed"] = pool.CROWD = 2

if Path("celery-defaults").exists():  # as a host site's own Celery app has them
    app.conf.broker_transport_options["ack_emulation"] = True

can_consume = virtual.QoS.can_consume
virtual.QoS.can_consume = lambda self: not Path("deaf").exists() and can_consume(self)

flow = erp.flow  # each file in VIDIMA_FLOWS must have one
