"""Real processes on a real RabbitMQ."""

import json
import signal
from pathlib import Path

import pytest

from tests.servers import wait_until
from tests.vidima.production.proxy import Web
from tests.workflow.recovery.acts import APPROVE_ALL
from tests.workflow.recovery.conftest import TESTS, Stage
from tests.workflow.web.people import PASSWORD

pytestmark = pytest.mark.rabbitmq

ONCE_EACH = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}


@pytest.fixture
def stage(installation, rabbitmq):
    stage = Stage(installation)
    installation.environment["VIDIMA_FLOWS"] += f",{TESTS / 'workflow/recovery/flows/erp.py'}"
    installation.migrate()
    return stage


@pytest.fixture
def over_tls(installation, rabbitmq):
    installation.environment["CELERY_BROKER_URL"] = rabbitmq.tls_url
    installation.environment["SSL_CERT_FILE"] = str(installation.directory / "authority.pem")


@pytest.fixture
def start(installation, stage):
    """Starts a payout through one web process, which keeps its connection to the broker."""
    installation.run("user", "add", "otto", "--role", "operator", "--password-stdin", input=PASSWORD)
    token, web = installation.run("token", "add", "otto").stdout.strip(), Web(installation)

    def start(name, priority="normal", **values):
        body = {"flow": "payout", "priority": priority, "input": {"name": name, **values}}
        return web.api(token, "threads", body, Host="localhost", **{"Idempotency-Key": name})

    return start


def broker_finding(installation, url):
    installation.environment["CELERY_BROKER_URL"] = url
    report = installation.run("doctor", "--json", check=False).stdout
    assert "guest:guest" not in report and "wrong-password" not in report
    return next((each["level"], each["text"]) for each in json.loads(report) if each["part"] == "broker")


def test_priorities_and_queues_need_no_sweeper(installation, stage):
    for priority in ("low", "normal", "high"):
        installation.start("payout", {"name": priority}, "--priority", priority)
    (booking,) = stage.start(("booking", {"name": "paper"})).values()
    worker = installation.spawn("worker", "--workers", 1, "--queues", "default")
    stage.wait_for("low", "notify")

    lines = Path(installation.directory, "journal.txt").read_text().splitlines()
    assert [line.split()[0] for line in lines if line.endswith("price")] == ["high", "normal", "low"]
    assert (booking.status, booking.attempts("book")) == ("running", [])
    assert "erp" in installation.run("doctor", check=False).stdout

    installation.spawn("worker", "--queues", "erp")
    installation.wait_until_settled()
    assert (booking.status, worker.stop()) == ("completed", 0)


def test_no_process_needs_a_restart_after_the_broker_crashes(installation, rabbitmq, stage, start):
    worker, sweeper = installation.spawn("worker", "--workers", 1), installation.spawn("sweeper")
    start("approved", needs_review=True)
    installation.wait_until_settled()
    stage.hold("paying", "pay")
    start("paying")
    stage.wait_for("paying", "pay")

    rabbitmq.stop()
    start("started")
    installation.run_python(APPROVE_ALL)
    assert broker_finding(installation, rabbitmq.url)[0] == "failed"
    stage.release()
    rabbitmq.start()
    installation.wait_until_settled()
    assert [stage.runs(name) for name in ("approved", "paying", "started")] == [ONCE_EACH] * 3
    wait_until(lambda: installation.run("doctor", check=False).returncode == 0, "doctor to find nothing")

    assert sweeper.stop() == 0  # so that only the web process can send the next message
    start("later")
    stage.wait_for("later", "notify")
    assert worker.stop() == 0


@pytest.mark.usefixtures("over_tls")
def test_a_start_does_not_wait_for_a_frozen_broker(installation, rabbitmq, stage, start):
    installation.spawn("worker")
    installation.spawn("sweeper")
    start("before", needs_review=True)
    installation.wait_until_settled()

    rabbitmq.send_signal(signal.SIGSTOP)
    installation.start("payout", {"name": "command"})
    start("web", "low")  # its queue is new to this connection, so it waits for an answer
    assert broker_finding(installation, rabbitmq.tls_url)[0] == "failed"
    rabbitmq.send_signal(signal.SIGCONT)
    installation.wait_until_settled()
    assert stage.runs("command") == stage.runs("web") == ONCE_EACH


def test_a_step_may_outlast_the_consumer_timeout(installation, rabbitmq, stage):
    rabbitmq.stop()
    rabbitmq.start(consumer_timeout=1)
    worker = installation.spawn("worker")
    stage.hold("slow", "pay")
    (slow,) = stage.payouts("slow").values()
    stage.wait_for("slow", "pay")
    wait_until(lambda: "delivery acknowledgement" in rabbitmq.log, "the broker to close the channel")

    stage.hold("next", "pay")
    stage.payouts("next")
    stage.wait_for("next", "pay")
    stage.release()
    installation.wait_until_settled()
    assert (slow.status, stage.runs("slow"), stage.runs("next")) == ("completed", ONCE_EACH, ONCE_EACH)
    assert worker.stop() == 0


def test_doctor_says_why_the_broker_refuses(installation, rabbitmq, stage):
    assert broker_finding(installation, rabbitmq.url)[0] == "ok"
    for url, words in (
        (rabbitmq.url.replace(":guest@", ":wrong-password@"), "ACCESS_REFUSED"),
        (f"{rabbitmq.url[:-1]}elsewhere", "vhost elsewhere not found"),
        (rabbitmq.tls_url, "certificate verify failed"),
    ):
        level, text = broker_finding(installation, url)
        assert level == "failed" and words in text
