"""Admins manage people, and signing in is guarded."""

import re
import time
from base64 import b32decode

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from django.core.cache import cache
from django.test import Client
from pytest_django.asserts import assertContains

from review.accounts.actions import named
from review.models import Identity
from tests.workflow.web.people import PASSWORD
from tests.workflow.web.refunds import answer
from vidima.cli.accounts import user_command
from workflow.machine.chain import INSTALLATION
from workflow.models import Event
from workflow.web.permissions import roles_of

pytestmark = pytest.mark.sqlite


@pytest.fixture(autouse=True)
def _no_earlier_attempts():
    cache.clear()
    yield
    cache.clear()


@pytest.fixture
def admin(person, client_of):
    return client_of(person("ada", "admin"))


def record():
    events = Event.objects.filter(chain=INSTALLATION).exclude(kind="content.read").order_by("seq")
    return [(event.kind, event.actor_name or event.actor) for event in events]


def sign_in(name, password=PASSWORD):
    client = Client()
    return client, client.post("/accounts/login/", {"login": name, "password": password})


def test_an_admin_adds_a_person_changes_their_roles_and_closes_the_account(admin, refunds):
    admin.post("/people/add/", {"save": "", "username": "ben", "password": PASSWORD, "roles": ["reviewer"]})
    (ben, _), page, request = sign_in("ben"), f"/people/{named('ben').pk}/", refunds.waiting()
    assert ben.get(f"/review/{request.id}/").status_code == 200
    admin.post(page, {"save": "", "roles": ["auditor"]})
    assert answer(ben, request, "approved").status_code == 403
    admin.post(page, {"active": "no"})
    assert ben.get("/audit/").url.startswith("/accounts/login/")

    assert record() == [("account.added", "ada"), ("account.roles_changed", "ada"), ("account.closed", "ada")]
    change = Event.objects.get(kind="account.roles_changed").data
    assert (change["added"], change["removed"]) == (["auditor"], ["reviewer"])
    assertContains(admin.get("/people/", {"q": "auditor"}), "Closed")


@pytest.mark.parametrize("change", [{"save": "", "roles": ["reviewer"]}, {"active": "no"}])
def test_the_last_admin_stays(admin, change):
    assertContains(admin.post(f"/people/{named('ada').pk}/", change), "would leave no admin", status_code=422)
    assert (roles_of(named("ada")), record()) == ({"admin"}, [])


def test_a_refused_change_changes_nothing(admin, person):
    ben = person("ben", "reviewer")
    weak = admin.post(f"/people/{ben.pk}/", {"save": "", "roles": ["admin"], "password": "short"})
    assertContains(weak, "too short", status_code=422)
    twin = admin.post("/people/add/", {"save": "", "username": "BEN", "password": PASSWORD})
    assertContains(twin, "already an account", status_code=422)
    assert (roles_of(ben), record()) == ({"reviewer"}, [])


def test_the_command_leaves_roles_that_come_from_a_provider(person):
    Identity.objects.create(user=person("sam", "admin"), issuer="https://sso.example.test", subject="u-1")
    result = CliRunner().invoke(user_command, ["roles", "sam", "--role", "reviewer"])
    assert "come from the provider" in str(result.exception)
    assert roles_of(named("sam")) == {"admin"}


def test_an_authenticator_app_is_a_second_step_and_is_named_in_the_decision(admin, refunds, person):
    ben = person("ben", "reviewer")
    client, _ = sign_in("ben")
    client.post("/accounts/reauthenticate/", {"password": PASSWORD})
    secret = re.search('id="secret">(.*?)<', client.get("/accounts/security/totp/activate/").text)[1]
    app = TOTP(b32decode(secret), 6, SHA1(), 30)
    client.post("/accounts/security/totp/activate/", {"code": app.generate(time.time()).decode()})

    (client, asked), request = sign_in("ben"), refunds.waiting()
    assert answer(client, request, "approved").url.startswith("/accounts/login/")
    assertContains(client.post(asked.url, {"code": "abcdef"}), "Incorrect code")
    client.post(asked.url, {"code": app.generate(time.time() + 30).decode()})
    assertContains(answer(client, request, "approved", htmx=True), "a password and an authenticator app")
    assert request.decisions.get().authenticated == "password+totp"

    admin.post(f"/people/{ben.pk}/", {"reset": ""})
    assert sign_in("ben")[1].url == "/"
    assert record() == [("account.totp_added", "ben"), ("account.totp_removed", "ada")]


def test_five_wrong_passwords_shut_an_account_for_a_while(person):
    person("ben", "reviewer")
    for _ in range(5):
        assertContains(sign_in("ben", "a guess")[1], "not correct")
    assertContains(sign_in("ben")[1], "Too many failed login attempts")
