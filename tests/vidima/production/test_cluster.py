"""Two of each process on one database, in production settings, and one of each killed in the middle of its work."""

import json
from collections import Counter

import pytest

from tests.servers import wait_until
from tests.vidima.production.proxy import Web
from tests.vidima.webhooks.receiver import Receiver

SET_UP = """
from django.contrib.auth import get_user_model
from vidima.tokens import make_token
from review.accounts.actions import add_account
from vidima.webhooks.delivery import decrypted
from vidima.webhooks.views import add_webhook
from workflow.machine.enums import PROGRAM
add_account("ada", "a long test password", ["operator"], by=PROGRAM)
print(make_token(get_user_model().objects.get(), by=PROGRAM).secret)
print(decrypted(add_webhook(url="{url}", events=["thread.completed"], by=PROGRAM).secret))
"""
PATH = {"price": 1, "look_up": 1, "pay": 1, "notify": 1}


@pytest.fixture(
    params=[
        pytest.param((), id="redis", marks=pytest.mark.postgres),
        pytest.param(("rabbitmq", "pgbouncer"), id="rabbitmq", marks=[pytest.mark.rabbitmq, pytest.mark.pgbouncer]),
    ]
)
def cluster(request, production):
    production.environment["VIDIMA_WEBHOOK_NETWORKS"] = "127.0.0.1/32"
    for server in request.param:
        request.getfixturevalue(server)
    production.run("migrate")
    return production


def test_losing_one_web_process_one_worker_and_one_sweeper_loses_and_repeats_nothing(cluster, journal):
    with Receiver() as receiver:
        token, secret = cluster.run_python(SET_UP.format(url=receiver.url)).split()

        def start(web, name):
            return web.api(token, "threads", {"flow": "payout", "input": {"name": name}}, **{"Idempotency-Key": name})

        # The first worker takes these two before there is a second, so they are in its hands when it dies.
        doomed = [cluster.spawn("worker", "--workers", 3), cluster.spawn("sweeper")]
        lost_web, web = Web(cluster), Web(cluster)
        for name, node in (("looking", "look_up"), ("paying", "pay")):
            journal.hold(name, node)
            start(lost_web, name)
            journal.wait_for(name, node)
        cluster.spawn("worker", "--workers", 2)
        cluster.spawn("sweeper")
        journal.hold("t0", "price")
        start(web, "t0")
        journal.wait_for("t0", "price")

        names = [f"t{number}" for number in range(20)]
        first = [start((lost_web, web)[number % 2], name)["id"] for number, name in enumerate(names[:10])]
        wait_until(lambda: len(receiver.posts) >= 9, "the second worker to finish the rest of them")
        delivered = "SELECT 1 FROM vidima_message WHERE standing = 'delivered'"
        wait_until(lambda: len(cluster.query(delivered)) == 9, "their webhooks to be noted")
        cluster.crash(*doomed, lost_web.process)
        journal.release()

        ids = [start(web, name)["id"] for name in names]
        cluster.wait_until_settled()
        wait_until(lambda: len(receiver.posts) >= 21, "every webhook")

    assert ids[:10] == first
    cluster.run("verify")
    assert {"ok", "warning"} >= {finding["level"] for finding in json.loads(cluster.run("doctor", "--json").stdout)}
    statuses = Counter(thread["status"] for thread in cluster.threads())
    assert statuses == {"completed": 21, "waiting_for_reconciliation": 1}
    assert journal.runs("paying") == {"price": 1, "look_up": 1, "pay": 1}
    assert journal.runs("looking") == {**PATH, "look_up": 2}
    assert [name for name in names[1:] if journal.runs(name) != PATH] == []
    assert journal.runs("t0")["pay"] == 1
    told = Counter(post.verified(secret)["data"]["thread_id"] for post in receiver.posts)
    assert set(ids) < set(told) and set(told.values()) == {1}
