import pytest
from playwright.sync_api import expect

from tests.browser import sign_in
from tests.workflow.web.people import PASSWORD
from vidima.models import Message, Webhook
from vidima.webhooks.delivery import decrypted, deliver_due
from workflow.models import Event


@pytest.fixture
def admin(person, client_of):
    return client_of(person("ada", "admin"))


@pytest.mark.parametrize(
    "url", ["", "localhost/hook", "ftp://localhost", "http://", "http://a:b@localhost", "http://[x"]
)
def test_a_url_that_cannot_be_used_is_refused_beside_its_field(admin, url):
    response = admin.post("/webhooks/", {"url": url, "events": "thread.failed"})
    assert (response.status_code, list(response.context["form"].errors)) == (422, ["url"])
    assert not Webhook.objects.exists()


def test_each_change_is_on_the_chain_without_its_secrets(admin, receiver):
    fields = {"url": f"{receiver.url}/secret-path", "events": "thread.failed"}
    admin.post("/webhooks/", fields)
    webhook = Webhook.objects.get()
    address = f"/webhooks/{webhook.id}/"
    admin.post(f"{address}settings/", {**fields, "paused": "on"})
    assert all(
        decrypted(webhook.secret) not in admin.get(url).text for url in ("/webhooks/", address, f"{address}settings/")
    )
    for action in ("rekey", "test", "delete"):
        admin.post(f"{address}{action}/")
    events = Event.objects.order_by("seq")
    assert [(event.kind, event.actor_name) for event in events] == [
        (f"webhook.{did}", "ada") for did in ("added", "changed", "rekeyed", "deleted")
    ]
    assert "secret-path" not in str(list(events.values())) and "whsec_" not in str(list(events.values()))
    assert not Message.objects.exists()


@pytest.mark.browser
@pytest.mark.sqlite
def test_an_admin_adds_a_webhook_sees_it_fail_and_sends_again(live_server, page, person, receiver):
    person("ada", "admin")
    sign_in(page, f"{live_server.url}/webhooks/", "ada", PASSWORD)
    page.get_by_label("URL").fill(receiver.url)
    page.get_by_role("button", name="Add webhook").click()
    secret = page.get_by_label("Signing secret").input_value()
    page.get_by_role("link", name="Go to the delivery log").click()
    page.get_by_role("button", name="Send a test").click()
    log = page.get_by_role("region", name="Delivery log")
    expect(log).to_contain_text("Not tried yet")

    receiver.status = 503
    deliver_due(Webhook.objects.get().id)
    expect(log).to_contain_text("HTTP 503")
    page.get_by_role("button", name="Send them all now").click()
    expect(page.get_by_text("1 message will be sent again.")).to_be_visible()
    receiver.status = 200
    deliver_due(Webhook.objects.get().id)
    expect(log).to_contain_text("Delivered")
    assert [post.verified(secret)["type"] for post in receiver.posts] == ["webhook.test"] * 2
