import pytest
from django.contrib.auth import get_user_model
from django.db import OperationalError, connection
from django.test import Client
from pytest_django.asserts import assertContains, assertNotContains

from tests.workflow.web.people import PASSWORD
from workflow.web.registry import links_for

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize(("role", "home"), [("operator", "/"), ("admin", "/"), ("reviewer", "/review/")])
def test_signing_in_leads_to_where_one_works(client, person, role, home):
    person("ada", role)
    response = client.post("/accounts/login/", {"login": "ada", "password": PASSWORD}, follow=True)
    assert (response.status_code, response.request["PATH_INFO"]) == (200, home)


def test_a_wrong_password_is_refused(client, person):
    person("ada", "operator")
    assertContains(client.post("/accounts/login/", {"login": "ada", "password": "no"}), "not correct")
    assert client.get("/").status_code == 302


def test_sign_up_is_closed(client):
    response = client.post("/accounts/signup/", {"username": "eve", "password1": PASSWORD, "password2": PASSWORD})
    assertContains(response, "Sign-up is closed")
    assert not get_user_model().objects.exists()


def test_a_password_is_changed_only_by_its_owner(client, person, client_of):
    for page in ("password/change", "password/set", "reauthenticate"):
        assert client.get(f"/accounts/{page}/").url.startswith("/accounts/login/")
    ada = person("ada", "reviewer")
    change = {"oldpassword": PASSWORD, "password1": "another long one", "password2": "another long one"}
    assertContains(client_of(ada).post("/accounts/password/change/", change, follow=True), "successfully changed")
    ada.refresh_from_db()
    assert ada.check_password("another long one")


@pytest.mark.parametrize(
    ("role", "shown"),
    [
        ("operator", {"/", "/flows/", "/batches/", "/evals/", "/tokens/"}),
        ("reviewer", {"/review/", "/tokens/"}),
        ("auditor", {"/", "/flows/", "/batches/", "/audit/", "/audit/retention/", "/evals/", "/tokens/"}),
    ],
)
def test_navigation_shows_what_the_roles_allow(person, client_of, role, shown):
    response = client_of(person("ada", role)).get("/", follow=True)
    assert {link.url for link in links_for(response.wsgi_request)} == shown


def test_htmx_is_sent_to_a_whole_sign_in_page_and_back_to_the_page_it_was_on():
    headers = {"HX-Request": "true", "HX-Current-URL": "http://testserver/review/?show=closed"}
    strict = Client(enforce_csrf_checks=True)
    for response in (strict.get("/", headers=headers), strict.post("/start/", headers=headers)):
        assert response["HX-Redirect"] == "/accounts/login/?next=/review/%3Fshow%3Dclosed"


def test_a_form_without_its_token_is_refused_in_plain_words(person, client_of):
    response = client_of(person("ada", "operator"), enforce_csrf_checks=True).post("/start/any/")
    assertContains(response, "That form is out of date", status_code=403)


def test_error_pages_are_styled_and_say_what_to_do(person, client_of):
    client = client_of(person("ada", "operator"), raise_request_exception=False)
    assertContains(client.get("/audit/"), "needs the role auditor", status_code=403)
    assertContains(client.get("/nowhere/"), "vidima.css", status_code=404)


def test_a_database_that_does_not_answer_shows_in_the_health_check_and_as_a_styled_page(person, client_of):
    def fail(*_):
        raise OperationalError("gone")

    client = client_of(person("ada", "operator"), raise_request_exception=False)
    assert client.get("/healthz").json() == {"status": "ok"}
    with connection.execute_wrapper(fail):
        health, page = client.get("/healthz"), client.get("/")
    assertNotContains(health, "gone", status_code=503)
    assertContains(page, "Something went wrong", status_code=500)


def test_pages_allow_nothing_inline_or_remote_and_their_files_are_served(client):
    policy = client.get("/accounts/login/")["Content-Security-Policy"]
    allowed = {(name, source) for name, *sources in map(str.split, policy.split(";")) for source in sources}
    assert {rule for rule in allowed if rule[1] not in ("'self'", "'none'")} == {("img-src", "data:")}
    for name in ("vidima.css", "vidima.js", "fonts/inter-latin.woff2"):
        assert b"".join(client.get(f"/static/vidima/{name}").streaming_content)
