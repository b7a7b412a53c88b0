"""Against an OpenID provider built on Authlib, on loopback."""

import pytest
import requests
from django.contrib.auth import get_user_model
from django.core.exceptions import ImproperlyConfigured
from django.test import Client
from oidc_provider_mock import run_server_in_thread
from playwright.sync_api import expect
from pytest_django.asserts import assertContains

from review.people.accounts import named
from tests.review.test_people import record
from tests.web.people import PASSWORD
from vidima.settings.identity import openid_provider
from workflow.web.roles import roles_of

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


class Provider:
    def __init__(self, port):
        self.url = f"http://localhost:{port}"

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
        provider = Provider(server.server_port)
        given = {"URL": provider.url, "CLIENT_ID": "vidima", "CLIENT_SECRET": "secret", "NAME": "Acme"}
        for name, value in (given | {"ROLES": "cn=support,o=acme=reviewer; leads = Reviewer, admin"}).items():
            monkeypatch.setenv(f"VIDIMA_OIDC_{name}", value)
        settings.SOCIALACCOUNT_PROVIDERS = openid_provider()
        yield provider


def test_roles_follow_the_providers_groups_at_each_sign_in(provider):
    for groups, roles in [(["leads", "other"], {"reviewer", "admin"}), ("cn=support,o=acme", {"reviewer"})]:
        provider.knows(groups=groups)
        assertContains(provider.sign_in(Client()), "Sign out")
        assert roles_of(named("sam")) == roles
    provider.knows(groups=[])
    assertContains(provider.sign_in(Client()), "None of your groups has a role", status_code=403)
    assert roles_of(named("sam")) == set()
    assert record() == [("account.added", "sso"), *[("account.roles_changed", "sso")] * 2]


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


def test_a_provider_that_is_down_is_reported_in_words(provider, settings, client):
    settings.SOCIALACCOUNT_PROVIDERS["openid_connect"]["APPS"][0]["settings"]["server_url"] += "/nowhere"
    assert "could not be reached" in client.get("/accounts/oidc/sso/login/").text


def test_a_mapping_that_makes_no_sense_is_refused(monkeypatch):
    monkeypatch.setenv("VIDIMA_OIDC_ROLES", "reviewer")
    with pytest.raises(ImproperlyConfigured, match="must look like"):
        openid_provider()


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
