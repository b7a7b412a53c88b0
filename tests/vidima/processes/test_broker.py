import os
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from tests.servers import Redis, free_port

PUBLISH = """
from uuid import uuid4
from django.conf import settings
from workflow.broker import wake
settings.configure(VIDIMA_CELERY_APP="vidima.celery.app")
print("sent" if wake(uuid4()) else "gave up")
"""


def publish_to(port):
    environment = {**os.environ, "CELERY_BROKER_URL": f"redis://127.0.0.1:{port}/0"}
    return subprocess.run([sys.executable, "-c", PUBLISH], env=environment, capture_output=True, text=True, timeout=60)


@pytest.mark.redis
def test_publishing_reaches_a_broker_that_is_up(tmp_path):
    with Redis(tmp_path) as broker:
        assert publish_to(urlsplit(broker.url).port).stdout == "sent\n"


def test_publishing_gives_up_on_a_broker_that_is_down():
    assert publish_to(free_port()).stdout == "gave up\n"


def test_publishing_gives_up_on_a_broker_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert publish_to(silent.getsockname()[1]).stdout == "gave up\n"


def test_the_app_does_not_take_the_place_of_a_sites_own():
    from celery import current_app

    from vidima.celery import app

    assert current_app._get_current_object() is not app
