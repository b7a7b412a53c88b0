"""Chat notices, through Apprise to a webhook on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from pydantic import SecretStr

from review.chat import Channel, send_to_chat
from review.models import ChatMessage, Decision
from review.notifications import send_notices
from tests.harness import pass_time
from tests.workflow.web.refunds import Refunds
from workflow.config import overridden
from workflow.store import clock

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def webhook():
    hook = SimpleNamespace(status=200, received=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if hook.status == 200:
                hook.received.append((self.path, body))
            self.send_response(hook.status)
            self.end_headers()

        def log_message(self, *_):
            """Not on standard error."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        hook.url = lambda path: f"json://127.0.0.1:{server.server_port}/{path}?rto=60&cto=60"
        yield hook
        server.shutdown()


def after(**time):
    pass_time(**time)
    send_notices()
    send_to_chat()


def test_each_channel_hears_of_its_roles_once_with_a_link_and_no_content(webhook, refunds, rita, rob, client):
    setting = f"reviewer={webhook.url('desk')}; counsel, admin = {webhook.url('legal')}; {webhook.url('all')};"
    with overridden(chat=SecretStr(setting)):
        request = refunds.waiting("my secret grievance")
        Refunds("contracts", role="counsel").waiting("my secret contract")
        rita.post(f"/review/{request.id}/claim/", {"to": "rob"})  # which concerns one person
        after(seconds=11)
        after(hours=1)
    titles = sorted((path, body["title"].removeprefix("Vidima: ")) for path, body in webhook.received)
    one = "1 request waits for review"
    assert titles == [("/all", "2 requests wait for review"), ("/desk", one), ("/legal", one)]
    assert "secret" not in str(webhook.received)
    (link,) = re.findall(r"http\S+", dict(webhook.received)["/desk"]["message"])
    assert link == f"http://localhost:8000/review/{request.id}/"
    assert (client.get(link).status_code, rita.get(link).status_code) == (302, 200)
    assert not Decision.objects.exists() and not ChatMessage.objects.exists()


def test_a_failing_channel_is_retried_and_its_url_is_in_no_row_or_log(webhook, refunds, rita, caplog, mailoutbox):
    with overridden(chat=SecretStr(f"no-such-scheme://t0ken; {webhook.url('t0ken')}")):
        webhook.status = 503
        refunds.waiting()
        after(seconds=11)
        assert (len(mailoutbox), ChatMessage.objects.count()) == (1, 2)
        assert "t0ken" not in str(list(ChatMessage.objects.values()))
        webhook.status = 200
        after(minutes=2)
        after(days=4)
    assert (len(webhook.received), ChatMessage.objects.count()) == (1, 0)
    assert "entry 1 of VIDIMA_CHAT is not a URL" in caplog.text and "entry 2 of VIDIMA_CHAT did not" in caplog.text
    assert "t0ken" not in "".join(each.getMessage() for each in caplog.records if each.levelname != "DEBUG")


def test_the_backlog_of_a_failing_channel_delays_no_other(webhook, refunds, monkeypatch):
    monkeypatch.setattr("review.chat._MESSAGES_PER_RUN", 2)
    ChatMessage.objects.bulk_create(
        ChatMessage(address="removed", created_at=clock.now(), due_at=clock.now()) for _ in range(2)
    )
    with overridden(chat=SecretStr(webhook.url("desk"))):
        refunds.waiting()
        after(seconds=11)
    assert len(webhook.received) == 1


@pytest.mark.parametrize(("role", "teams"), [("reviewer", [""]), ("reviewer@hr", ["hr"]), ("reviewer@*", ["", "hr"])])
def test_a_channel_hears_only_of_its_team(role, teams):
    assert [team for team in ("", "hr") if Channel(1, frozenset([role]), "").hears("reviewer", team)] == teams
