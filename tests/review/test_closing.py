"""Closing an account ends its sign-ins for good."""

import re
import time
from base64 import b32decode
from importlib import import_module
from types import SimpleNamespace

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from django.apps import apps
from django.contrib.auth.models import User
from django.db import connection

from review.accounts import actions
from review.accounts.actions import set_active, set_password
from tests.review.test_accounts import _no_earlier_attempts, record, sign_in  # noqa: F401
from tests.vidima.api.callers import Caller, problem
from tests.workflow.web.people import PASSWORD
from vidima.cli import main
from workflow.machine.enums import PROGRAM, Actor
from workflow.store.transaction import installation_chain


def by_page(user, active, admin):
    admin.post(f"/people/{user.pk}/", {"active": "yes" if active else "no"})


def by_command(user, active, _):
    assert CliRunner().invoke(main, ["user", "reopen" if active else "close", user.username]).exit_code == 0


def by_saving(user, active, _):
    user.is_active = active
    user.save()


def by_update(user, active, _):
    User.objects.filter(pk=user.pk).update(is_active=active)
    actions.record_unseen_closures()


def is_in(client):
    return client.get("/tokens/").status_code == 200


@pytest.mark.parametrize("engine", ["db", "signed_cookies"])
@pytest.mark.parametrize("turn", [by_page, by_command, by_saving, by_update])
def test_reopening_revives_no_session_and_no_token(transactional_db, settings, person, client_of, turn, engine):
    settings.SESSION_ENGINE = f"django.contrib.sessions.backends.{engine}"
    ben, ada = person("ben", "operator"), person("ada", "admin")
    theirs, adas_token = client_of(ada), Caller(ada)
    for _ in range(2):
        session, token = client_of(ben), Caller(ben)
        assert (is_in(session), token.get("threads").status_code) == (True, 200)
        turn(ben, False, theirs)
        turn(ben, True, theirs)
        assert (is_in(session), problem(token.get("threads"), 401)) == (False, "This token is revoked.")
    assert (is_in(theirs), adas_token.get("threads").status_code) == (True, 200)
    kinds = [kind for kind, _ in record()]
    assert (kinds.count("account.closed"), kinds.count("token.revoked")) == (2, 2)


def test_saving_an_open_account_ends_nothing(person, client_of):
    session = client_of(ben := person("ben", "operator"))
    ben.save()
    actions.record_unseen_closures()
    assert (is_in(session), record()) == (True, [])


def close_and_reopen(user):
    set_active(user, False, by=PROGRAM)
    set_active(user, True, by=PROGRAM)


@pytest.mark.parametrize("end", [close_and_reopen, lambda user: set_password(user, "another long one", by=PROGRAM)])
def test_closing_or_a_reset_ends_the_accounts_own_pages_and_a_sign_in_that_waits_for_its_code(person, end):
    ben = person("ben", "operator")
    session, _ = sign_in("ben")
    session.post("/accounts/reauthenticate/", {"password": PASSWORD})
    secret = re.search('id="secret">(.*?)<', session.get("/accounts/security/totp/activate/").text)[1]
    app = TOTP(b32decode(secret), 6, SHA1(), 30)
    session.post("/accounts/security/totp/activate/", {"code": app.generate(time.time()).decode()})
    halfway, asked = sign_in("ben")
    assert halfway.get(asked.url).status_code == 200

    end(ben)

    assert session.get("/accounts/security/").url.startswith("/accounts/login/")
    halfway.post(asked.url, {"code": app.generate(time.time() + 30).decode()})
    assert not is_in(halfway)


@pytest.mark.parametrize("reopened", [False, True])
def test_the_upgrade_ends_the_sign_ins_of_accounts_that_were_closed_before_it(person, client_of, monkeypatch, reopened):
    ben = person("ben", "operator")
    session, token = client_of(ben), Caller(ben)
    with monkeypatch.context() as patch, installation_chain() as chain:
        patch.setattr("workflow.signals.installation_event_recorded.receivers", [])
        chain.append(actions.CLOSED, PROGRAM, {"account": Actor.of(ben).id})
    later = Caller(ben)
    User.objects.update(is_active=reopened)

    import_module("review.migrations.0002_closure").end_earlier_sign_ins(apps, SimpleNamespace(connection=connection))

    User.objects.update(is_active=True)
    assert (is_in(session), token.get("threads").status_code) == (False, 401)
    assert (is_in(client_of(ben)), later.get("threads").status_code) == (True, 200)
