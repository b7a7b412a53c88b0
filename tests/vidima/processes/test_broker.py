import os
import socket
import subprocess
import sys

from tests.servers import free_port

PUBLISH = """
from kombu.exceptions import OperationalError
from vidima.celery import app
try:
    app.send_task("vidima.drive", ["1"])
except OperationalError:
    print("gave up")
"""


def publish_to(port):
    environment = {**os.environ, "CELERY_BROKER_URL": f"redis://127.0.0.1:{port}/0"}
    return subprocess.run([sys.executable, "-c", PUBLISH], env=environment, capture_output=True, text=True, timeout=60)


def test_publishing_gives_up_on_a_broker_that_is_down():
    assert publish_to(free_port()).stdout == "gave up\n"


def test_publishing_gives_up_on_a_broker_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert publish_to(silent.getsockname()[1]).stdout == "gave up\n"


def test_the_app_does_not_take_the_place_of_a_sites_own():
    from celery import current_app

    from vidima.celery import app

    assert current_app._get_current_object() is not app
