"""Every page that a link leads to, for each role, in light and dark. So a new page needs no line here."""

import re
from collections import Counter
from html import unescape
from urllib.parse import parse_qs, urljoin, urlsplit

import pytest
from axe_playwright_python.sync_playwright import Axe
from django.conf import settings
from django.urls import Resolver404, resolve

from tests.browser import sign_in
from tests.review.busy_queue import fill_the_desk, fill_the_office
from tests.workflow.web.people import PASSWORD
from workflow.web.permissions import ROLES

pytestmark = pytest.mark.browser

UNLINKED = ["/accounts/login/", "/accounts/signup/", "/accounts/oidc/cancelled/", "/nowhere/"]
INLINE = """[...document.querySelectorAll("*")].filter((element) =>
  element.matches("script:not([src], [type='application/json']), style") ||
  element.getAttributeNames().some((name) => /^(on|hx-on)/.test(name))).map((element) => element.outerHTML)"""
# Only serious faults count, so the rules for lesser ones need not run.
VIOLATIONS = """(contrast) => axe.run(contrast ?? document, {
  resultTypes: ["violations"], preload: false,
  runOnly: contrast ? ["color-contrast", "link-in-text-block"] : axe._audit.rules.filter((rule) =>
    rule.enabled && !["minor", "moderate"].includes(rule.impact) &&
    !rule.tags.some((tag) => axe._audit.tagExclude.includes(tag))).map((rule) => rule.id),
}).then((found) => found.violations)"""
# For each visible element with text: its font and colours, and the colours of all that is around it.
LOOKS = """[...document.body.querySelectorAll("*")].filter((element) => element.checkVisibility() &&
  (element.value || [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
).map((element, index) => {
  const { fontSize, fontWeight, textDecorationLine } = getComputedStyle(element);
  const look = new Set([`${element.tagName} ${element.className} ${fontSize} ${fontWeight} ${textDecorationLine}`]);
  for (let each = element; each; each = each.parentElement) {
    const { color, fill, backgroundColor, opacity } = getComputedStyle(each);
    look.add(`${color} ${fill} ${backgroundColor} ${opacity}`);
  }
  element.dataset.look = index;
  return [...look].join();
})"""


def kind_of(url):
    """Two addresses of one route count as one page, unless they choose different tabs."""
    parts = urlsplit(url)
    try:
        return resolve(parts.path).view_name, *parse_qs(parts.query).get("show", ())
    except Resolver404:
        return None


def pages_within_reach(client):
    found, tried, ahead = {}, set(), [("/", None)]
    while ahead:
        url, source = ahead.pop(0)
        if (kind := kind_of(url)) is None or kind in tried:
            continue
        tried.add(kind)
        response = client.get(url, follow=True)
        assert response.status_code == 200, f"{url}, linked from {source}"
        if response["Content-Type"].startswith("text/html"):
            found[kind] = url
            links = re.findall(r'<a [^>]*?href="([/?][^"]*)"', response.text)
            ahead += [(urljoin(url, unescape(link)), url) for link in links]
    return found


def with_axe(page):
    page.add_init_script(Axe().axe_script)  # the browser then compiles it once for all pages
    return page


def faults_on(page, url, looks_seen, *, sheet=None):
    page.emulate_media(color_scheme="light")
    response = page.goto(url)
    assert "script-src 'self'" in response.headers["content-security-policy"]
    faults = [f"inline: {element[:80]}" for element in page.evaluate(INLINE)]
    ids = Counter(page.evaluate("[...document.querySelectorAll('[id]')].map((element) => element.id)"))
    faults += [f"drawn twice: #{id}" for id, count in ids.items() if count > 1]
    page.evaluate("for (const details of document.querySelectorAll('details')) details.open = true")
    page.evaluate("(id) => document.getElementById(id)?.showPopover()", sheet)
    faults += [f"light: {fault}" for fault in violations(page)]
    # Only colours differ in the dark, and measuring contrast is slow. So each look is measured where it is new.
    page.emulate_media(color_scheme="dark")
    new = {look: index for index, look in enumerate(page.evaluate(LOOKS)) if look not in looks_seen}
    looks_seen.update(new)
    if new:
        faults += [f"dark: {fault}" for fault in violations(page, [f"[data-look='{each}']" for each in new.values()])]
    return faults


def violations(page, contrast_of=None):
    return [
        f"{violation['id']} at {[node['target'][0] for node in violation['nodes'][:3]]}"
        for violation in page.evaluate(VIOLATIONS, contrast_of)
        if violation["impact"] in ("serious", "critical")
    ]


@pytest.fixture
def site(transactional_db, person, client_of):
    """Each role's client, the addresses to visit as that role, and the kinds of page that links led to."""
    clients = {role: client_of(person(role, role)) for role in ROLES}
    requests = fill_the_desk(client_of(person("rita", "reviewer")))
    preview = fill_the_office(clients["operator"])
    visits, seen = {None: UNLINKED}, set()
    for role, client in clients.items():
        client.post("/accounts/reauthenticate/", {"password": PASSWORD})
        found = pages_within_reach(client)
        visits[role] = [url for kind, url in found.items() if kind not in seen]
        seen |= found.keys()
    visits["reviewer"] += [f"/review/{request.id}/" for request in requests]
    visits["reviewer"] += [f"/review/{requests[3].id}/edit/", f"/review/{requests[1].id}/checking/", "/audit/"]
    visits["operator"].append(preview)
    return clients, visits, seen


def assert_walk_went_far(seen):
    assert {("vidima_workflow:failure",), ("vidima_workflow:batch",), ("vidima_evals:compare",)} <= seen
    assert {("vidima_review:queue", "closed"), ("vidima_people:person",), ("mfa_activate_totp",)} <= seen


@pytest.mark.postgres  # on SQLite, the next test makes the same walk
def test_every_page_that_a_link_leads_to_opens(site):
    *_, seen = site
    assert_walk_went_far(seen)


@pytest.mark.sqlite
def test_no_page_has_a_serious_fault_or_inline_script(live_server, site, new_page):
    clients, visits, seen = site
    assert_walk_went_far(seen)
    faults, looks_seen = {}, set()
    for role, urls in visits.items():
        page = with_axe(new_page())
        if role:
            session = clients[role].cookies[settings.SESSION_COOKIE_NAME]
            page.context.add_cookies([{"name": session.key, "value": session.value, "url": live_server.url}])
        faults |= {url: found for url in urls if (found := faults_on(page, f"{live_server}{url}", looks_seen))}
        page.close()
    assert not faults, "\n".join(f"{url}: {found}" for url, found in faults.items())


@pytest.mark.parametrize("sheet", ["keys", "hand-over"])
@pytest.mark.sqlite
def test_a_sheet_has_no_serious_fault(live_server, refunds, person, rob, page, sheet):
    person("ada", "reviewer")
    url = f"{live_server}/review/{refunds.waiting().id}/"
    sign_in(page, url, "ada", PASSWORD)
    assert faults_on(with_axe(page), url, set(), sheet=sheet) == []


@pytest.mark.sqlite
def test_text_that_is_hard_to_read_in_the_dark_alone_is_found(live_server, page):
    looks_seen, url = set(), f"{live_server}/accounts/login/"
    assert faults_on(with_axe(page), url, looks_seen) == []
    faint = "@media (prefers-color-scheme: dark) { label { color: #333 !important } }"
    page.route("**/vidima.css", lambda route: route.fulfill(body=route.fetch().text() + faint, content_type="text/css"))
    [fault] = faults_on(page, url, looks_seen)
    assert fault.startswith("dark: color-contrast")
