"""A new password ends the sessions and API tokens from before it."""

from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.db import connection

from review.accounts import actions
from review.accounts.actions import set_password
from tests.review.test_accounts import _no_earlier_attempts, record, sign_in  # noqa: F401
from tests.review.test_closing import is_in
from tests.vidima.api.callers import Caller, problem
from tests.workflow.web.people import PASSWORD
from vidima.models import Token
from workflow.machine.enums import PROGRAM

NEW = "another long password"
pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.sqlite]


def by_an_admin(user):
    set_password(user, NEW, by=PROGRAM)


def by_its_owner(user):
    session, _ = sign_in(user.username)
    session.post("/accounts/password/change/", {"oldpassword": PASSWORD, "password1": NEW, "password2": NEW})
    assert is_in(session)
    assert ("account.password_set", user.username) in record()


def by_a_host_site(user):
    user.password = make_password(NEW)
    user.save(update_fields=["password"])


def by_update(user):
    User.objects.filter(pk=user.pk).update(password=make_password(None))


@pytest.mark.parametrize("change", [by_an_admin, by_its_owner, by_a_host_site, by_update])
def test_a_new_password_ends_earlier_sessions_and_tokens(person, client_of, change):
    ben = person("ben", "operator")
    session, token, anothers = client_of(ben), Caller(ben), Caller(person("ada", "operator"))
    change(ben)
    assert "revoked" in problem(token.get("threads"), 401)
    assert not is_in(session)
    assert [kind for kind, _ in record()].count("token.revoked") == 1
    ben.refresh_from_db()
    assert [each.get("threads").status_code for each in (anothers, Caller(ben))] == [200, 200]


@pytest.mark.parametrize(("change", "status"), [(lambda user: sign_in(user.username), 200), (by_an_admin, 401)])
def test_a_stronger_hash_of_the_same_password_keeps_the_tokens(person, settings, change, status):
    token = Caller(ben := person("ben", "operator"))
    settings.PASSWORD_HASHERS = ["django.contrib.auth.hashers.ScryptPasswordHasher", *settings.PASSWORD_HASHERS]
    change(ben)
    assert User.objects.get().password.startswith("scrypt$")
    assert token.get("threads").status_code == status


def test_the_upgrade_keeps_tokens_unless_a_reset_is_on_record_since(person, monkeypatch):
    earlier = Caller(ben := person("ben", "operator"))
    with monkeypatch.context() as patch:
        patch.setattr("workflow.signals.installation_event_recorded.receivers", [])
        actions.record_password_change(ben, by=PROGRAM)
    later, never_reset = Caller(ben), Caller(person("ada", "operator"))
    Token.objects.update(password_fingerprint="")

    upgrade = import_module("vidima.migrations.0003_token_passwords_and_rate")
    upgrade.tie_tokens_to_passwords(apps, SimpleNamespace(connection=connection))

    assert [each.get("threads").status_code for each in (earlier, later, never_reset)] == [401, 200, 200]
