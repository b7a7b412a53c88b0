import sys
from datetime import timedelta
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from uuid import uuid4

import pytest
from django.apps import apps
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from standardwebhooks.webhooks import WebhookVerificationError

from tests.harness import ADA, in_parallel
from tests.servers import wait_until
from tests.vidima.webhooks.receiver import Receiver
from tests.workflow.web.refunds import Refunds, moved_on
from vidima.models import Attempt, Message, Webhook
from vidima.webhooks import delivery, views
from vidima.webhooks.delivery import Dispatcher, decrypted, deliver_due, new_secret
from workflow.actions import cancel_thread
from workflow.signing.keys import ensure_keys
from workflow.store import clock
from workflow.store.outbox import LEASE

EVERYTHING = list(delivery.TYPES.values())


@pytest.fixture
def webhook(transactional_db, receiver):
    return views.add_webhook(url=f"{receiver.url}/hooks?a=1", events=EVERYTHING, by=ADA)


def test_messages_verify_with_the_standards_library_and_hold_no_content(webhook, receiver, refunds):
    thread_id = refunds.waiting("my card is 4242").thread_id
    cancel_thread(thread_id, by=ADA, reason="a private reason")
    deliver_due(webhook.id)
    waiting, cancelled = (post.verified(decrypted(webhook.secret)) for post in receiver.posts)
    assert (waiting["type"], cancelled["type"]) == ("thread.waiting_for_human_review", "thread.cancelled")
    assert waiting["data"].pop("seq") < cancelled["data"]["seq"]
    assert waiting["data"] == {
        "thread_id": str(thread_id),
        "flow": "refunds",
        "version": 1,
        "status": "waiting_for_human_review",
        "cause": "gate",
        "outcome": None,
        "current_nodes": ["sign_off"],
    }
    assert "private" not in str(cancelled)
    assert receiver.posts[0].path == "/hooks?a=1"
    with pytest.raises(WebhookVerificationError):
        receiver.posts[0]._replace(body=receiver.posts[1].body).verified(decrypted(webhook.secret))


def test_a_webhook_hears_only_of_its_flow_and_events(receiver, refunds):
    views.add_webhook(url=receiver.url, events=["thread.completed"], flow="refunds", by=ADA)
    refunds.waiting()
    moved_on(Refunds("other").start(amount_usd=0))
    moved_on(completed := refunds.start(amount_usd=0))
    assert list(Message.objects.values_list("type", "thread_id")) == [("thread.completed", completed)]


def test_a_change_that_is_rolled_back_sends_nothing(webhook, refunds):
    thread_id = refunds.start()
    with transaction.atomic():
        cancel_thread(thread_id, by=ADA, reason="no")
        assert Message.objects.exists()
        transaction.set_rollback(True)
    assert not Message.objects.exists()


def test_a_thread_pays_one_query_however_many_webhooks_listen(webhook, refunds):
    views.add_webhook(url=webhook.url, events=EVERYTHING, by=ADA)
    with CaptureQueriesContext(connection) as queries:
        moved_on(refunds.start(amount_usd=0))
    own_queries = sum("vidima_webhook" in query["sql"] or "vidima_message" in query["sql"] for query in queries)
    assert own_queries == (connection.vendor == "sqlite")  # on PostgreSQL it is part of the commit's one statement
    assert Message.objects.count() == 2


def test_a_failure_is_tried_again_under_the_same_id_until_the_tries_run_out(webhook, receiver, refunds, slow_clock):
    receiver.status = 500
    refunds.waiting()
    for tries, pause in enumerate(
        [*(timedelta(seconds=each) for each in Message.RETRY_SECONDS), timedelta(days=9)], start=1
    ):
        deliver_due(webhook.id)
        deliver_due(webhook.id)  # too soon
        assert len(receiver.posts) == tries
        clock.shift += pause
    assert Message.objects.values_list("standing", "due_at").get() == ("failed", None)

    receiver.status = 200
    views.send_again(Message.objects.all())
    deliver_due(webhook.id)
    assert Message.objects.get().standing == "delivered"
    assert [attempt.outcome for attempt in Attempt.objects.all()] == ["HTTP 500"] * 11 + ["HTTP 200"]
    assert len({post.headers["webhook-id"] for post in receiver.posts}) == 1


def test_several_sweepers_send_each_message_once(webhook, receiver):
    for _ in range(10):
        delivery.add_test_message(webhook)
    assert in_parallel(*[partial(deliver_due, webhook.id)] * 4) == [None] * 4
    sent = [post.headers["webhook-id"] for post in receiver.posts]
    assert sorted(sent) == sorted(Message.objects.values_list("public_id", flat=True))


def test_a_message_whose_sweeper_died_goes_out_after_the_lease(webhook, receiver, monkeypatch):
    delivery.add_test_message(webhook)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(delivery, "post", lambda *_: sys.exit())
        deliver_due(webhook.id)
    clock.shift += LEASE
    deliver_due(webhook.id)
    assert len(receiver.posts) == 1


def test_a_receiver_that_hangs_holds_up_no_other(webhook, receiver):
    receiver.answering.clear()
    delivery.add_test_message(webhook)
    sender = Dispatcher()
    sender.dispatch()
    wait_until(lambda: receiver.posts, "the first receiver to be called")
    with Receiver() as other:
        delivery.add_test_message(views.add_webhook(url=other.url, events=EVERYTHING, by=ADA))
        sender.dispatch()
        wait_until(Attempt.objects.exists, "the second receiver's answer")
    assert Attempt.objects.get().message.webhook.url == other.url
    receiver.answering.set()
    for thread in sender._threads.values():
        thread.join()


def test_a_paused_webhook_keeps_its_messages(webhook, receiver, refunds):
    change = partial(views.change_webhook, webhook, by=ADA)
    change(paused=True)
    refunds.waiting()
    deliver_due(webhook.id)
    assert receiver.posts == []
    change(paused=False)
    deliver_due(webhook.id)
    assert len(receiver.posts) == 1


def test_an_old_secret_works_for_a_day_beside_the_new(webhook, receiver):
    new = views.rekey_webhook(webhook, by=ADA)
    for _ in range(2):
        delivery.add_test_message(webhook)
        deliver_due(webhook.id)
        clock.shift += views.OLD_SECRET_VALID_FOR
    during, after = receiver.posts
    assert during.verified(decrypted(webhook.secret)) and during.verified(new) and after.verified(new)
    with pytest.raises(WebhookVerificationError):
        after.verified(decrypted(webhook.secret))


def test_a_message_outlasts_a_long_pause_unless_its_thread_expires(webhook, receiver, refunds):
    views.change_webhook(webhook, paused=True, by=ADA)
    kept, gone = (refunds.waiting("my card").thread_id for _ in range(2))
    Message.objects.filter(thread_id=gone).update(thread_id=uuid4())
    clock.shift += 2 * delivery.KEPT_FOR
    delivery.prune()
    views.change_webhook(webhook, paused=False, by=ADA)
    deliver_due(webhook.id)
    assert [post.verified(decrypted(webhook.secret))["data"]["thread_id"] for post in receiver.posts] == [str(kept)]


def test_the_database_alone_gives_no_secret(webhook, receiver, configure, tmp_path):
    secrets = [decrypted(webhook.secret), views.rekey_webhook(webhook, by=ADA)]
    assert not any(secret.removeprefix("whsec_") in str(list(Webhook.objects.values())) for secret in secrets)

    configure(home=tmp_path)
    ensure_keys()
    delivery.add_test_message(webhook)
    deliver_due(webhook.id)
    assert not receiver.posts and "cannot read the signing secret" in Attempt.objects.get().outcome

    new = views.rekey_webhook(webhook, by=ADA)
    views.send_again(Message.objects.all())
    deliver_due(webhook.id)
    assert receiver.posts[0].verified(new)


def test_a_secret_of_release_0_1_is_encrypted_and_still_signs(webhook, receiver):
    Webhook.objects.update(secret=(plain := new_secret()))
    for _ in range(2):
        import_module("vidima.migrations.0004_encrypt_webhook_secrets").encrypt(
            apps, SimpleNamespace(connection=connection)
        )
    delivery.add_test_message(webhook)
    deliver_due(webhook.id)
    assert receiver.posts[0].verified(plain) and Webhook.objects.get().secret != plain


def test_the_log_is_pruned_by_age(webhook):
    delivery.add_test_message(webhook)
    deliver_due(webhook.id)
    clock.shift += delivery.KEPT_FOR
    delivery.add_test_message(webhook)
    delivery.prune()
    assert (Message.objects.get().standing, Attempt.objects.count()) == ("pending", 0)
