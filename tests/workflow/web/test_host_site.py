"""The pages under a prefix in someone else's URLconf, with none of the standalone site's routes."""

import re
from html import unescape

import pytest
from django.urls import include, path

from tests.workflow.web.refunds import moved_on

urlpatterns = [path("ai/", include("vidima.routes"))]


@pytest.mark.urls(__name__)
@pytest.mark.sqlite
def test_every_link_stays_under_the_prefix_and_an_approval_works(refunds, person, client_of):
    request, client = refunds.waiting(), client_of(person("ada", "operator", "reviewer", "auditor"))
    seen, unseen = set(), {"/ai/"}
    while unseen:
        seen.add(url := unseen.pop())
        page = client.get(url, follow=True)
        assert page.status_code == 200, url
        text = "" if page.streaming else unescape(page.text)
        unseen |= set(re.findall(r'(?:href|hx-get|hx-post)="(/(?!static/)[^"#]*)', text)) - seen
        unseen = {url for url in unseen if "since=" not in url}  # the same pages, for other periods
    assert {f"/ai/review/{request.id}/", f"/ai/threads/{request.thread_id}/steps/2/"} <= seen

    client.post(f"/ai/review/{request.id}/", {"outcome": "approved", "manifest_digest": request.manifest_digest})
    moved_on(request.thread_id)
    assert len(refunds.paid) == 1
