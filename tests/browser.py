"""Chromium, for the tests that use pages as people do. Mark such a test `browser`, and take `page` or `new_page`."""

import re
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.services import CHROMIUM, require

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
PATIENCE_MS = 60_000
# Playwright would click a button as soon as it is drawn, which can be before the page's deferred scripts have run.
NO_CLICKS_UNTIL_LOADED = """{
  const sheet = new CSSStyleSheet();
  sheet.replaceSync("body { pointer-events: none }");
  document.adoptedStyleSheets = [sheet];
  addEventListener("load", () => (document.adoptedStyleSheets = []));
}"""


_running = ExitStack()


@cache
def _browser():
    _running.callback(_browser.cache_clear)
    # Playwright keeps an event loop running in this thread, which Django would take for async code of ours.
    _running.enter_context(pytest.MonkeyPatch.context()).setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
    playwright = _running.enter_context(sync_playwright())
    expect.set_options(timeout=PATIENCE_MS)
    return _running.enter_context(playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS))


@pytest.fixture(scope="module")
def chromium(request):
    require("browser", request.config)
    return _browser()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """One browser serves the modules that follow one another in using it. Other tests must not meet its event loop."""
    try:
        return (yield)
    finally:
        if nextitem is None or not (nextitem.path == item.path or "chromium" in nextitem.fixturenames):
            _running.close()


@pytest.fixture
def new_page(chromium):
    """Opens a page with cookies of its own. A script error or a breach of the content policy fails the test."""
    contexts, faults = [], []

    def open_page(**options):
        contexts.append(chromium.new_context(**options))
        contexts[-1].set_default_timeout(PATIENCE_MS)
        if options.get("java_script_enabled", True):
            contexts[-1].add_init_script(NO_CLICKS_UNTIL_LOADED)
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(new_page):
    return new_page()


def sign_in(page, url, username, password):
    """Post the sign-in form without drawing it, and go to `url`."""
    form = urljoin(url, "/accounts/login/")
    token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.request.get(form).text())[1]
    given = {"csrfmiddlewaretoken": token, "login": username, "password": password}
    assert page.request.post(form, form=given, max_redirects=0).status == 302
    page.goto(url)
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()


def fill_in_sign_in(page, username, password):
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Sign in").click()
    expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    page.wait_for_load_state()


def add_authenticator(page):
    """Give the page a virtual authenticator, whose user is always there and passes its check until told not to."""
    session = page.context.new_cdp_session(page)
    session.send("WebAuthn.enable")
    kind = {"protocol": "ctap2", "transport": "internal", "hasResidentKey": True, "hasUserVerification": True}
    added = session.send("WebAuthn.addVirtualAuthenticator", {"options": {**kind, "isUserVerified": True}})
    return SimpleNamespace(
        verifies=lambda passes: session.send("WebAuthn.setUserVerified", {**added, "isUserVerified": passes})
    )
