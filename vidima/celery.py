"""The Celery app. Messages only wake workers: what is due is in the database."""

import os
import ssl
from typing import Any
from urllib.parse import parse_qs, urlsplit

from celery import Celery, signals
from django.core.exceptions import ImproperlyConfigured

from workflow.config import config

QUEUES = ("vidima", "vidima.bulk")


def tls_options(url: str) -> dict[str, Any] | None:
    """By default Celery checks no certificate for `rediss://`, and no host name for `amqps://`."""
    first, *fallbacks = map(urlsplit, url.split(";"))
    if "ssl" in parse_qs(first.query):  # it would replace these options
        raise ImproperlyConfigured(
            "CELERY_BROKER_URL cannot take `ssl=`. For TLS, start it with amqps:// or rediss://."
        )
    if first.scheme == "rediss":
        return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True}
    if first.scheme == "amqps":
        # With None, Celery fills in the name of the server that it tries.
        return {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": None if fallbacks else first.hostname}
    return None


# Celery's Django fixup would put the working directory first on the import path and reconnect for every task.
app = Celery("vidima", set_as_current=False, fixups=[], include=["workflow.tasks"])
app.conf.update(
    task_queues={name: {"exchange": name, "routing_key": name} for name in QUEUES},
    task_default_queue=QUEUES[0],
    accept_content=["json"],
    task_ignore_result=True,
    result_backend_thread_safe=True,  # there is none, and Celery would otherwise look for it in each new thread
    # With late acknowledgement a worker takes a message only for a free slot, so none waits behind a slow node.
    task_acks_late=True,
    worker_prefetch_multiplier=1,
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_redirect_stdouts=False,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    # Workers wait for a broker forever. Publishers give up at once, because the sweeper will send again.
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_connection_timeout=1,
    task_publish_retry=False,
)

if broker_url := os.environ.get("CELERY_BROKER_URL"):
    app.conf.update(
        broker_url=broker_url,
        broker_use_ssl=tls_options(broker_url),
        broker_transport_options={
            "max_retries": 0,
            "socket_connect_timeout": 1,
            "socket_timeout": 1,
            # Redis need not keep a copy of each delivered message, since the sweeper sends a lost one again.
            # With the copies, an acknowledgement that fails costs the worker a slot for good.
            "ack_emulation": False,
        },
    )
else:
    app.conf.update(
        broker_url="filesystem://localhost",
        broker_transport="vidima.processes.file_transport:Transport",
        broker_transport_options={"folder": str(config().home / "broker")},
    )


@signals.worker_init.connect
def _put_back_no_message(sender: Any, **_: object) -> None:
    """Kombu would try that when it loses Redis, fail, and leave a file in the temporary folder each time."""
    if sender.app is app and (transport := app.connection_for_read().transport).driver_type == "redis":
        transport.Channel.do_restore = False  # the sweeper sends them again
