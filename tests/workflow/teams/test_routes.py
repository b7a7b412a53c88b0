"""Every route of the pages and the API, as someone who has every role in another team.

A new route is walked without a line here, if its parameters are known. Otherwise the test fails until `fill` makes
something for that parameter to name.
"""

import json
import re
from difflib import ndiff
from uuid import UUID, uuid4

import pytest
from django.test import Client
from django.urls import URLResolver, get_resolver, path, reverse
from django.utils import timezone

from audit.models import Verification
from tests.vidima.api.callers import Caller
from tests.workflow.teams.offices import fill, member
from workflow.models import Event
from workflow.models.scoping import own_models, rule_of
from workflow.store import clock
from workflow.web.views import dashboard

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.sqlite]

WORD = "zebrafish"
# These say which part of a thing is meant, and name nothing of a team.
PARTS = {"number": 1, "version": 1, "kind": "csv", "wait": "receipt"}
PARTS_OF_ROUTE = {
    "vidima_workflow:pause_schedule": {"name": "yearly"},
    "vidima_workflow:resume_schedule": {"name": "yearly"},
}
MADE_UP = {UUID: uuid4(), int: 987_654, str: "zz_never_known"}  # it sorts as WORD does
BODIES = {
    "vidima_api:send_to_wait": {"value": "paid"},
    "vidima_api:decide_request": {"outcome": "rejected", "manifest_digest": "0", "comment": "No."},
}
EXPORT = {"rows": "threads-with-content", "format": "csv"}
# All teams share the log. The others list what the visitor has just read or used.
CHANGE_WITH_USE = {"vidima_audit:integrity", "vidima_audit:checkpoint", "vidima:tokens"}
CHANGE_WITH_USE |= {"vidima_audit:access_log", "vidima_audit:access_log_export"}
SHARED_TABLES = {
    *("Installation", "KeyCheck", "ProcessHeartbeat", "Outage", "Restore", "DatabaseOids", "ThreadMessage"),
    *("Closure", "Identity", "Mail", "Leaf", "Log", "Unscrubbed", "Verification", "CacheEntry", "RateBucket", "Token"),
    *("SearchProgress", "Submission", "Absence", "ChatMessage"),
}


def routes(patterns, namespaces=(), parameters=()):
    for pattern in patterns:
        found = (*parameters, *pattern.pattern.regex.groupindex)
        if isinstance(pattern, URLResolver):
            yield from routes(pattern.url_patterns, (*namespaces, *filter(None, [pattern.namespace])), found)
        elif not pattern.callback.__module__.startswith("allauth.") and (pattern.name or namespaces != ("vidima_api",)):
            yield ":".join([*namespaces, pattern.name]), found


def address(name, parameters, values):
    known = PARTS | values | PARTS_OF_ROUTE.get(name, {})
    assert known.keys() >= set(parameters), f"{name} is not covered: give its parameters a value in offices.fill"
    return reverse(name, kwargs={each: known[each] for each in parameters})


def query(name, values):
    """Each way in which a page takes a thing from its query string."""
    thread, flow, run = values["thread_id"], values["flow"], values["run_id"]
    if name == "vidima_evals:compare":
        return {"before": run, "after": run}
    words = str(thread)[:8] if name == "vidima_audit:search_ids" else values["word"]
    if "search" in name or name in ("vidima_audit:erase_found", "vidima_api:list_threads"):
        return {"q": words}
    return {"thread": [thread, values["expired"]], "thread_id": thread, "like": thread, "flow": flow, "q": words}


class Visitor:
    def __init__(self, user):
        self.client, self.secret = Client(), Caller(user).secret
        self.client.force_login(user)

    def open(self, method, name, url, data=None):
        if name.startswith("vidima_api:"):
            headers = {"Authorization": f"Bearer {self.secret}"}
            body = json.dumps(BODIES.get(name, {})) if method == "POST" else ""
            response = self.client.generic(method, url, body, "application/json", headers=headers, query_params=data)
        elif method == "POST":
            response = self.client.post(url, {"reason": "Trying.", "verb": "cancel", "outcome": "rejected"})
        else:
            response = self.client.get(url, data)
        self.client.cookies.pop("messages", None)
        if response["Content-Type"] == "text/event-stream":
            response.close()
            return f"{response.status_code} a stream"
        text = response.getvalue().decode(errors="replace")
        # Tokens against forgery and double clicks, signed forms and times differ in each answer.
        text = re.sub(r'value="[\w:.-]{32,}"|"[A-Za-z0-9]{64}"|<time.*?</time>|(?<=seconds)\{.*', "", text)
        return f"{response.status_code} {response.get('Location', '')}\n{text}"


def without(values, text):
    """A page may repeat what its address held, or the short form of an id."""
    texts = {part for value in map(str, values) if len(value) > 5 for part in (value, value[:8])}
    return re.sub("|".join(map(re.escape, sorted(texts, key=len, reverse=True))), "", text)


def differences(seen, expected):
    return [line.strip()[:300] for line in ndiff(expected.splitlines(), seen.splitlines()) if line[0] in "+-"][:4]


def test_on_every_route_another_teams_things_look_as_if_they_did_not_exist(person, monkeypatch):
    monkeypatch.setattr(dashboard, "MIN_ROWS_TO_CACHE", 0)
    monkeypatch.setattr(dashboard, "CACHE_TIME_FACTOR", 10**6)
    now = timezone.now()
    monkeypatch.setattr(clock, "now", lambda: now + clock.shift)
    Verification.objects.bulk_create(Verification(asked_at=now, started_at=now, finished_at=now) for _ in range(2))
    stranger = member(person, "sam", "support")
    own, _ = fill("own", "support", stranger)
    every_route = dict(routes(get_resolver().url_patterns))
    lists = [name for name, parameters in every_route.items() if not parameters]
    stranger = Visitor(stranger)
    pages_before, shift = {name: stranger.open("GET", name, reverse(name), EXPORT) for name in lists}, clock.shift

    member(person, f"{WORD}_of_no_team", "")
    real, ids = fill(WORD, "finance", owner := member(person, f"{WORD}_owner", "finance"))
    made_up = {name: MADE_UP[type(value)] for name, value in real.items()} | {"sha256": "f" * 64}
    clock.shift, owner, faults = shift, Visitor(owner), []
    dashboard.clear_cache()
    for url in ("/", "/batches/", "/audit/", f"/threads/{real['thread_id']}/"):  # fills the caches and the access log
        assert WORD in owner.open("GET", "", url)
    history = Event.objects.filter(chain__in=ids).count()

    # The stranger's own pages show that `fill` gives real addresses.
    for name, parameters in every_route.items():
        page = stranger.open("GET", name, address(name, parameters, own), {} if parameters else EXPORT)
        faults += [f"{name} shows {each}" for each in (WORD, *(str(id)[:8] for id in ids)) if each in page]
        if parameters and page.startswith("404"):
            faults.append(f"{name} is not covered: a team finds nothing of its own there")
        if name in pages_before.keys() - CHANGE_WITH_USE and page != pages_before[name]:
            faults.append(f"{name} was changed by the other team: {differences(page, pages_before[name])}")

    def answer(method, name, values):
        data = {} if name not in lists else query(name, values)
        text = stranger.open(method, name, address(name, every_route[name], values), data)
        return without([*real.values(), *made_up.values()], text)

    for name in every_route:
        for method in ("GET",) if name in lists else ("GET", "POST"):
            if (seen := answer(method, name, real)) != (expected := answer(method, name, made_up)):
                faults.append(f"{method} {name} differs from one that names nothing: {differences(seen, expected)}")

    tombstones = [f"/{prefix}/{real['expired']}/" for prefix in ("threads", "audit/records", "audit/threads")]
    assert [stranger.client.get(url).status_code for url in tombstones] == [404] * 3
    assert not faults, "\n".join(faults)
    assert Event.objects.filter(chain__in=ids).count() == history
    assert "own_bills" in pages_before["vidima_audit:export"]


def test_a_route_with_a_new_kind_of_parameter_is_not_covered():
    ((name, parameters),) = routes([path("invoices/<uuid:invoice_id>/", lambda request: None, name="invoice")])
    with pytest.raises(AssertionError, match="invoice is not covered"):
        address(name, parameters, {"thread_id": uuid4()})


def test_every_table_follows_a_team_or_is_known_to_be_shared():
    assert {model.__name__ for model in own_models() if not rule_of(model)} == SHARED_TABLES
