"""A form that is saved from a stale page changes only what its person changed."""

import re

import pytest
from django.urls import reverse

from audit.retention import is_held, place_hold, release_hold
from review.accounts import actions
from tests.audit.histories import ADMIN
from tests.harness import ADA, run, start
from tests.workflow.machine.effects import around
from vidima import Budget
from vidima.webhooks.views import add_webhook, change_webhook
from workflow.actions import raise_budget
from workflow.machine.enums import PROGRAM
from workflow.models import Thread
from workflow.web.permissions import roles_of


@pytest.fixture
def admin(transactional_db, person, client_of):
    return client_of(person("ada", "admin"))


def as_drawn(response):
    """What a browser would post from this page, untouched."""
    values = {field.name: field.value() for field in response.context["form"]}
    assert f'value="{values["shown"]}"' in response.text
    return {"save": "", **{name: value for name, value in values.items() if value not in (None, False)}}


def test_a_stale_people_form_keeps_what_another_admin_changed(admin, person):
    ben = person("ben", "reviewer", "admin", "auditor", email="old@example.test")
    page = f"/people/{ben.pk}/"
    mine = as_drawn(admin.get(page)) | {"roles": ["reviewer", "admin", "operator"]}
    actions.set_roles(ben, ["reviewer", "auditor", "finance"], by=PROGRAM)
    actions.set_email(ben, "new@example.test", by=PROGRAM)

    refused = admin.post(page, mine | {"password": "short"})
    assert admin.post(page, as_drawn(refused) | {"password": ""}).status_code == 302

    ben.refresh_from_db()
    assert (roles_of(ben), ben.email) == ({"reviewer", "finance", "operator"}, "new@example.test")
    admin.post(page, as_drawn(admin.get(page)) | {"email": ""})
    assert actions.named("ben").email == ""


def test_a_form_whose_first_values_cannot_be_read_changes_nothing(admin, person):
    ben = person("ben", "reviewer")
    response = admin.post(f"/people/{ben.pk}/", {"save": "", "shown": "garbled", "roles": ["admin"]})
    assert (response.status_code, "out of date" in response.text, roles_of(ben)) == (422, True, {"reviewer"})


def test_a_stale_webhook_form_keeps_what_another_admin_changed(admin):
    webhook = add_webhook(url="http://localhost/old", events=["thread.failed", "thread.completed"], by=ADA)
    page = f"/webhooks/{webhook.id}/settings/"
    stale = as_drawn(admin.get(page))
    change_webhook(webhook, url="http://localhost/new", paused=True, drop=["thread.completed"], by=ADA)

    assert "would send nothing" in admin.post(page, stale | {"events": ["thread.completed"]}).text
    admin.post(page, stale | {"events": [*stale["events"], "thread.cancelled"]})

    webhook.refresh_from_db()
    assert (webhook.url, webhook.paused) == ("http://localhost/new", True)
    assert webhook.events == ["thread.failed", "thread.cancelled"]


def test_a_stale_budget_form_raises_just_the_ceiling_that_was_changed(admin):
    thread = start(around("pure").flow)
    Thread.objects.update(budget_nanos=10**9, budget_tokens=100)
    page = f"/threads/{thread.id}/budget/"
    stale = as_drawn(admin.get(page))
    raise_budget(thread.id, Budget(tokens=500), by=ADA, authenticated="password", reason="Long")
    assert admin.post(page, stale | {"usd": "2", "reason": "Costly"}).status_code == 302
    assert (thread.budget_nanos, thread.budget_tokens) == (2 * 10**9, 500)


def test_a_stale_page_does_not_release_a_later_hold(admin):
    thread = run(around("pure").flow)
    page = reverse("vidima_audit:release", args=[thread.id])

    def form():
        return {"hold": re.search(r'name="hold" value="(\d+)"', admin.get(page).text)[1], "reason": "It is settled."}

    place_hold(thread.id, ADMIN, reason="One case")
    stale = form()
    release_hold(thread.id, ADMIN, reason="Over")
    place_hold(thread.id, ADMIN, reason="Another case")
    assert (admin.post(page, stale).status_code, is_held(thread.id)) == (409, True)
    assert (admin.post(page, form()).status_code, is_held(thread.id)) == (302, False)
