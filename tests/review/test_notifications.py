"""Mail, through a real SMTP server on loopback."""

import email
import email.policy
import re
import ssl
from datetime import timedelta

import pytest
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.models import QuerySet

from review.actions import raise_expiring
from review.models import Decision, Mail, Notice
from review.notifications import send_notices
from tests.harness import in_parallel, pass_time, run
from tests.servers import free_port
from tests.workflow.web.refunds import Refunds, answer, moved_on
from vidima import END, START, Flow, Input, State
from vidima.settings import mail_server
from workflow.actions import start_row
from workflow.machine.enums import PROGRAM

pytestmark = pytest.mark.django_db(transaction=True)


class Postbox:
    def __init__(self):
        self.port, self.received, self.refusals, self._server = free_port(), [], {}, None

    def open(self, **options):
        self._server = Controller(self, hostname="127.0.0.1", port=self.port, ready_timeout=60, **options)
        self._server.start()

    def close(self):
        self._server.stop()

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address not in self.refusals:
            envelope.rcpt_tos.append(address)
        return self.refusals.get(address, "250 OK")

    async def handle_DATA(self, server, session, envelope):
        self.received.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def after(self, **time):
        """To whom and about what mail comes once that time has passed."""
        before = len(self.received)
        pass_time(**time)
        raise_expiring()
        send_notices()
        return sorted((mail["To"], mail["Subject"].removeprefix("Vidima: ")) for mail in self.received[before:])


@pytest.fixture
def postbox(settings):
    box = Postbox()
    for name, value in mail_server(f"smtp://127.0.0.1:{box.port}").items():
        setattr(settings, name, value)
    box.open()
    yield box
    box.close()


def test_mail_arrives_once_after_an_outage_with_a_link_and_no_content(postbox, refunds, rita, client, person):
    person("otto", "operator", email="otto@example.test")
    person("gone", "reviewer", email="gone@example.test", is_active=False)
    postbox.close()
    request = refunds.waiting("my secret grievance")
    assert postbox.after(seconds=11) == postbox.after(minutes=2) == []
    postbox.open()
    assert postbox.after(minutes=3) == [("rita@example.test", "1 request waits for review")]
    assert postbox.after(hours=1) == []

    (mail,) = postbox.received
    assert "grievance" not in mail.as_string()
    (link,) = re.findall(r"http\S+", mail.get_content())
    assert link == f"http://localhost:8000/review/{request.id}/"
    assert (client.get(link).status_code, rita.get(link).status_code) == (302, 200)
    assert not Decision.objects.exists()


def test_a_slow_batch_makes_one_message(postbox, refunds, rita):
    threads = [start_row(refunds.flow, {"text": "row"}, [], by=PROGRAM).id for _ in range(3)]
    for thread_id in threads[:2]:
        moved_on(thread_id)
        assert postbox.after(minutes=5) == []
    moved_on(threads[2])
    assert postbox.after(seconds=11) == [("rita@example.test", "3 requests wait for review")]


def test_a_reminder_goes_out_once_and_a_hand_over_to_one_person(postbox, rita, rob, slow_clock):
    request = Refunds(expires_after=timedelta(hours=4)).waiting()
    assert len(postbox.after(seconds=11)) == 2
    rita.post(f"/review/{request.id}/claim/", {"to": "rob"})
    assert postbox.after(seconds=11) == [("rob@example.test", "1 request was handed to you")]
    postbox.after(hours=3)
    assert [subject for _, subject in postbox.after(seconds=11)] == ["1 request is about to expire"] * 2
    assert postbox.after(minutes=10) == []


def test_nothing_is_sent_for_what_was_decided_meanwhile_or_rolled_back(postbox, refunds, rita):
    answer(rita, refunds.waiting(), "approved")
    with transaction.atomic():
        refunds.waiting()
        transaction.set_rollback(True)
    assert postbox.after(seconds=11) == []
    assert not Notice.objects.exists()


def test_admins_hear_of_an_effect_that_needs_reconciling(postbox, rita, person):
    class Order(State):
        text: Input[str]

    flow = Flow("orders", Order)

    @flow.non_idempotent()
    def pay(order, ctx):
        raise ConnectionResetError

    flow.chain(START, pay, END)
    person("ada", "admin", email="ada@example.test")
    run(flow, text="x")
    assert postbox.after(seconds=11) == [("ada@example.test", "1 effect needs reconciling")]
    assert "http://localhost:8000/reconcile/" in postbox.received[0].get_content()


@pytest.mark.parametrize(("refusal", "kept"), [("550 No such user", 0), ("451 Try later", 1)])
def test_one_bad_address_holds_up_nobody_else(postbox, refunds, rita, rob, refusal, kept):
    postbox.refusals["rita@example.test"] = refusal
    refunds.waiting()
    assert [to for to, _ in postbox.after(seconds=11)] == ["rob@example.test"]
    assert Mail.objects.count() == kept
    assert (postbox.after(days=4), Mail.objects.count()) == ([], 0)


def test_two_sweepers_send_one_mail(postbox, refunds, rita):
    refunds.waiting()
    pass_time(seconds=11)
    assert in_parallel(send_notices, send_notices) == [None, None]
    assert len(postbox.received) == 1


@pytest.mark.filterwarnings("ignore:Requiring AUTH while not requiring TLS", "ignore:Session.login_data")
@pytest.mark.parametrize("scheme", ["smtp+starttls", "smtps"])
def test_the_password_goes_only_to_a_trusted_server(postbox, refunds, rita, settings, monkeypatch, tmp_path, scheme):
    def sign_in(server, session, envelope, mechanism, given):
        logins.append(tuple(given))
        return AuthResult(success=True)

    authority, context, logins = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), []
    authority.issue_cert("127.0.0.1").configure_cert(context)
    tls = {"ssl_context": context, "auth_require_tls": False} if scheme == "smtps" else {"tls_context": context}
    postbox.close()
    postbox.open(authenticator=sign_in, auth_required=True, **tls)
    for name, value in mail_server(f"{scheme}://me%40example.test:p%2Fw@127.0.0.1:{postbox.port}").items():
        setattr(settings, name, value)
    refunds.waiting()
    assert (postbox.after(seconds=11), logins) == ([], [])

    authority.cert_pem.write_to_path(tmp_path / "authority.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
    assert postbox.after(minutes=5) == [("rita@example.test", "1 request waits for review")]
    assert logins == [(b"me@example.test", b"p/w")]


def test_the_mail_servers_address():
    given = mail_server("smtp+starttls://me%40example.test:p%2Fw@mail.example.test")
    assert [given[f"EMAIL_{name}"] for name in ("HOST_USER", "HOST_PASSWORD", "PORT", "USE_TLS")] == [
        "me@example.test",
        "p/w",
        587,
        True,
    ]
    with pytest.raises(ImproperlyConfigured, match="VIDIMA_SMTP_URL must look like"):
        mail_server("mail.example.test:25")


def test_a_decision_made_while_notices_are_combined_holds_up_no_mail(postbox, refunds, rita, monkeypatch):
    def decide_after(*arguments, **options):
        groups = list(annotate(*arguments, **options))
        monkeypatch.undo()
        answer(rita, request, "approved")
        return groups

    request, annotate = refunds.waiting(), QuerySet.annotate
    pass_time(seconds=11)
    monkeypatch.setattr(QuerySet, "annotate", decide_after)
    send_notices()
    assert (Decision.objects.count(), Notice.objects.count(), len(postbox.received)) == (1, 0, 1)
