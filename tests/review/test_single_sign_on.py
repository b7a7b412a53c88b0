"""Against an OpenID provider built on Authlib, on loopback."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import import_module
from types import SimpleNamespace

import jwt
import pytest
import requests
from allauth.socialaccount.models import SocialAccount
from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.test import Client
from oidc_provider_mock import run_server_in_thread
from playwright.sync_api import expect
from pytest_django.asserts import assertContains
from werkzeug import Response

from review.accounts import sso
from review.accounts.actions import named
from review.models import Identity
from tests.review.test_accounts import record
from tests.vidima.api.callers import Caller
from tests.workflow.web.people import PASSWORD
from vidima.settings import openid_provider
from workflow.store import clock
from workflow.web.permissions import roles_of

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.sqlite,
]


class Provider:
    def __init__(self, server):
        self.url = f"http://localhost:{server.server_port}"
        self.edits = {}  # by path: what to do to a JSON answer, to stand for providers that differ from this one
        self.is_down = False
        self.paths = []
        self._app, server.app = server.app, self._answer

    def _answer(self, environ, start_response):
        self.paths.append(path := environ["PATH_INFO"])
        response = Response("Down", 503) if self.is_down else Response.from_app(self._app, environ, buffered=True)
        if path in self.edits and response.status_code == 200:
            response.data = json.dumps(self.edits[path](json.loads(response.data)))
        return response(environ, start_response)

    def revokes_tokens(self):
        """As a provider does when a person is removed, or their password is reset."""
        requests.post(f"{self.url}/users/u-1/revoke-tokens", timeout=60).raise_for_status()

    def knows(self, **claims):
        claims = {"preferred_username": "sam", "email": "sam@example.test", **claims}
        requests.put(f"{self.url}/users/u-1", json=claims, timeout=60).raise_for_status()

    def sign_in(self, client, query="", **choice):
        there = client.get(f"/accounts/oidc/sso/login/{query}").url
        back = requests.post(there, choice or {"sub": "u-1"}, allow_redirects=False, timeout=60).headers["Location"]
        return client.get(back, follow=True)


@pytest.fixture
def provider(settings, monkeypatch):
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    with run_server_in_thread() as server:
        provider = Provider(server)
        given = {"URL": provider.url, "CLIENT_ID": "vidima", "CLIENT_SECRET": "secret", "NAME": "Acme"}
        for name, value in (given | {"ROLES": "cn=support,o=acme=reviewer; leads = Reviewer, admin"}).items():
            monkeypatch.setenv(f"VIDIMA_OIDC_{name}", value)
        settings.SOCIALACCOUNT_PROVIDERS = openid_provider()
        settings.SOCIALACCOUNT_REQUESTS_TIMEOUT = 60
        yield provider


class SignedIn:
    """Sam's session and an API token of theirs."""

    def __init__(self, provider):
        self.session = Client()
        self.user = provider.sign_in(self.session).wsgi_request.user
        self.token = Caller(self.user)

    def statuses(self, *, after_minutes=0):
        """Of a call and a page that need the role `admin`."""
        clock.shift += timedelta(minutes=after_minutes)
        return self.token.get("threads").status_code, self.session.get("/people/").status_code


IN, OUT, FORBIDDEN = (200, 200), (401, 302), (403, 403)


@pytest.fixture
def sam(provider):
    provider.knows(groups=["leads"])
    return SignedIn(provider)


def without(name):
    return lambda answer: {key: value for key, value in answer.items() if key != name}


@pytest.mark.each_database
def test_roles_follow_the_providers_groups_at_each_sign_in(provider):
    for groups, roles in [(["leads", "other"], {"reviewer", "admin"}), ("cn=support,o=acme", {"reviewer"})]:
        provider.knows(groups=groups)
        assertContains(provider.sign_in(client := Client()), "Sign out")
        assert roles_of(named("sam")) == roles
    provider.knows(groups=[])
    assertContains(provider.sign_in(client), "None of your groups has a role", status_code=403)
    assert roles_of(named("sam")) == set()
    kinds = ["account.added", "account.roles_changed", "account.roles_changed", "account.signed_out"]
    assert record() == [(kind, "sso") for kind in kinds]


def test_the_address_follows_the_provider_and_one_that_is_not_valid_counts_as_none(provider):
    provider.knows(groups=["leads"], email="sam@corp")
    sam = SignedIn(provider)
    assert named("sam").email == ""
    provider.knows(groups=["leads"], email="new@example.test")
    assert (sam.statuses(after_minutes=1), named("sam").email) == (IN, "new@example.test")
    provider.edits["/userinfo"] = without("email")  # it then comes only at sign-in, in the ID token
    assert (sam.statuses(after_minutes=1), named("sam").email) == (IN, "new@example.test")


def test_no_account_is_made_for_a_stranger_or_after_a_denial(provider, client):
    provider.knows(groups=["admin"])
    assert provider.sign_in(client).status_code == 403
    assert "You are not signed in" in provider.sign_in(client, action="deny").text
    assert not get_user_model().objects.exists()


def test_the_same_name_and_address_do_not_open_a_local_account(provider, person, client, client_of):
    local = person("sam", "auditor", email="sam@example.test")
    provider.knows(groups=["leads"])
    assertContains(provider.sign_in(client_of(local), "?process=connect"), "cannot be joined", status_code=403)
    assert provider.sign_in(client).wsgi_request.user.pk not in (None, local.pk)
    assert roles_of(local) == {"auditor"}


def test_such_an_account_cannot_be_given_a_password(provider, client):
    provider.knows(groups=["leads"])
    provider.sign_in(client)
    client.post("/accounts/password/set/", {"password1": PASSWORD, "password2": PASSWORD})
    client.post(f"/people/{named('sam').pk}/", {"save": "", "roles": ["admin"], "password": PASSWORD})
    assert not named("sam").has_usable_password()


def test_adding_a_passkey_takes_a_fresh_sign_in(provider, client):
    provider.knows(groups=["leads"])
    provider.sign_in(client)
    add = "/accounts/security/webauthn/add/"
    assert client.get(add).status_code == 200
    session = client.session
    session["account_authentication_methods"][0]["at"] -= 3600
    session.save()
    assert client.get(add).url.startswith("/accounts/oidc/sso/login/?next=")


def test_a_provider_that_is_down_is_reported_in_words(provider, client):
    there = client.get("/accounts/oidc/sso/login/").url
    back = requests.post(there, {"sub": "u-1"}, allow_redirects=False, timeout=60).headers["Location"]
    provider.is_down = True
    for url in (back, "/accounts/oidc/sso/login/"):
        assertContains(client.get(url), "could not be reached", status_code=502)


@pytest.mark.parametrize("mapping", ["reviewer", "leads=admin,operator@customer support"])
def test_a_mapping_that_makes_no_sense_is_refused(monkeypatch, mapping):
    monkeypatch.setenv("VIDIMA_OIDC_ROLES", mapping)
    with pytest.raises(ImproperlyConfigured, match="must look like"):
        openid_provider()


def move_to_another_issuer(provider, settings):
    """The same server under another name, which it then gives as its issuer."""
    app = settings.SOCIALACCOUNT_PROVIDERS["openid_connect"]["APPS"][0]
    app["settings"]["server_url"] = provider.url.replace("localhost", "127.0.0.1")


def test_the_same_subject_at_another_issuer_is_another_person(provider, settings, sam):
    move_to_another_issuer(provider, settings)
    assert SignedIn(provider).user.pk != sam.user.pk
    provider.paths.clear()
    assert sam.statuses(after_minutes=1) == OUT
    assert "/oauth2/token" not in provider.paths


def test_user_info_about_someone_else_signs_nobody_in(provider, sam, client):
    provider.edits["/userinfo"] = lambda claims: claims | {"sub": "u-2"}
    assert "You are not signed in" in provider.sign_in(client).text
    assert sam.statuses(after_minutes=15) == OUT


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.each_database
def test_an_account_stored_without_its_issuer_is_upgraded(provider, settings, sam, moved):
    Identity.objects.all().delete()
    SocialAccount.objects.update(uid="u-1")
    if moved:
        move_to_another_issuer(provider, settings)

    upgrade = import_module("review.migrations.0004_issuers_and_role_groups")
    upgrade.key_accounts_by_issuer(apps, SimpleNamespace(connection=connection))

    assert sam.statuses() == OUT
    assert (SignedIn(provider).user == sam.user) is not moved
    assert sam.token.get("threads").status_code == (401 if moved else 200)


def test_a_change_of_groups_reaches_sessions_and_tokens_within_a_minute(provider, sam):
    provider.knows(groups=["cn=support,o=acme"])
    provider.paths.clear()
    assert (sam.statuses(), provider.paths) == (IN, [])
    assert sam.statuses(after_minutes=1) == FORBIDDEN
    provider.knows(groups=["leads"])
    clock.shift += timedelta(minutes=1)
    assert sam.session.get("/people/").status_code == 200


@pytest.mark.parametrize("has_refresh_token", [True, False])
@pytest.mark.parametrize("remove", [Provider.revokes_tokens, lambda provider: provider.knows(groups=[])])
def test_removal_ends_sessions_and_tokens_for_good(provider, remove, has_refresh_token):
    if not has_refresh_token:
        provider.edits["/oauth2/token"] = without("refresh_token")
    provider.knows(groups=["leads"])
    sam, unused = SignedIn(provider), SignedIn(provider)
    assert sam.statuses(after_minutes=20) == IN
    remove(provider)
    assert sam.statuses(after_minutes=1) == OUT
    provider.knows(groups=["leads"])
    assert (SignedIn(provider).statuses(), unused.statuses()) == (IN, OUT)


def test_signing_in_straight_after_a_reset_at_the_provider_does_not_hide_it(provider, sam):
    provider.revokes_tokens()
    assert (SignedIn(provider).statuses(), sam.statuses()) == (IN, OUT)


@pytest.mark.each_database
def test_the_sweeper_asks_about_people_who_are_away(provider, sam):
    provider.knows(groups=[])
    clock.shift += timedelta(minutes=10)
    sso.confirm_idle()
    assert (roles_of(sam.user), Identity.objects.get().grant) == (set(), "")


def test_an_outage_shuts_people_out_after_a_while_and_revokes_nothing(provider, sam):
    provider.is_down = True
    assert (sam.statuses(after_minutes=13), sam.statuses(after_minutes=2)) == (IN, OUT)
    provider.is_down = False
    assert sam.statuses(after_minutes=1) == (200, 302)


def test_with_only_an_expired_access_token_the_person_must_sign_in_again(provider):
    provider.edits["/oauth2/token"] = lambda tokens: without("refresh_token")(tokens) | {"expires_in": 1}
    provider.knows(groups=["leads"])
    sam = SignedIn(provider)
    assert sam.statuses(after_minutes=15) == OUT
    provider.sign_in(sam.session)
    assert sam.statuses() == IN


@pytest.mark.parametrize(
    ("groups", "seconds", "statuses"), [(["cn=support,o=acme"], 600, FORBIDDEN), (["leads"], -1, OUT)]
)
def test_groups_that_come_only_in_the_id_token_are_followed(provider, groups, seconds, statuses):
    provider.edits["/userinfo"] = without("groups")
    provider.knows(groups=["leads"])
    sam = SignedIn(provider)
    assert sam.statuses(after_minutes=1) == IN
    claims = {"iss": provider.url, "aud": "vidima", "sub": "u-1", "exp": time.time() + seconds, "groups": groups}
    provider.edits["/oauth2/token"] = lambda tokens: tokens | {"id_token": jwt.encode(claims, "k" * 32)}
    assert sam.statuses(after_minutes=15) == statuses


@pytest.mark.each_database
def test_requests_that_come_together_ask_once_and_all_get_the_answer(provider, sam):
    def call(_):
        try:
            return sam.token.get("threads").status_code
        finally:
            connection.close()

    clock.shift += timedelta(hours=1)
    provider.paths.clear()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(4))) == [200] * 4
    assert provider.paths.count("/oauth2/token") == 1


def test_the_providers_tokens_are_stored_encrypted_and_survive_a_change_of_secret_key(provider, settings):
    issued = []
    provider.edits["/oauth2/token"] = lambda tokens: issued.append(tokens) or tokens
    provider.knows(groups=["leads"])
    sam = SignedIn(provider)
    stored = str([*Identity.objects.values(), *SocialAccount.objects.values(), dict(sam.session.session)])
    assert [name for name in ("access_token", "refresh_token") if issued[0][name] in stored] == []
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [str(settings.SECRET_KEY)], "a new key"
    assert sam.statuses(after_minutes=15) == IN
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [], "a third key"
    assert sam.statuses(after_minutes=15) == OUT


def test_offline_access_is_asked_for_where_the_provider_lists_it(provider, client):
    assert "offline_access" not in client.get("/accounts/oidc/sso/login/").url
    provider.edits["/.well-known/openid-configuration"] = lambda told: told | {"scopes_supported": ["offline_access"]}
    assert "offline_access" in client.get("/accounts/oidc/sso/login/").url


@pytest.mark.browser
def test_in_a_browser_it_leads_back_to_the_request(provider, live_server, refunds, page):
    provider.knows(groups=["leads"])
    # The provider's own page names a stylesheet on the internet.
    page.route(lambda url: not url.startswith("http://localhost:"), lambda route: route.abort())
    page.goto(f"{live_server}/review/{refunds.waiting().id}/")
    page.get_by_role("link", name="Continue with Acme").click()
    page.get_by_placeholder("sub").fill("u-1")
    page.get_by_role("button", name="Authorize").click()
    page.get_by_role("button", name="Approve").click()
    expect(page.get_by_role("region", name="Decision")).to_contain_text("signed in with single sign-on")
