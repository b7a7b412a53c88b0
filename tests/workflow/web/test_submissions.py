"""A form that is posted twice acts once."""

import pytest
from django.urls import reverse
from pytest_django.asserts import assertContains

from tests.harness import in_parallel, start
from vidima.models import Token
from workflow.models import Submission
from workflow.web import submissions


def drawn(client, url, **fields):
    return {"csrfmiddlewaretoken": str(client.get(url).context["csrf_token"]), **fields}


def test_posts_of_one_form_act_once_and_all_succeed(refunds, person, client_of):
    user, thread = person("otto", "operator"), start(refunds.flow, text="x")
    clients, url = [client_of(user) for _ in range(3)], f"/threads/{thread.id}/cancel/"
    form = drawn(clients[0], url, reason="")
    assert [clients[0].post(url, form).status_code for _ in range(2)] == [422, 422]
    assert not Submission.objects.exists()

    form["reason"] = "Not needed"
    responses = in_parallel(*(lambda client=client: client.post(url, form) for client in clients))
    assert [response.url for response in responses] == [f"/threads/{thread.id}/"] * 3
    assert len(thread.events("thread.cancelled")) == 1
    assert str(thread.id) not in Submission.objects.get().answer
    assert clients[0].post(url, drawn(clients[0], "/", reason="Not needed")).status_code == 422


@pytest.mark.sqlite
def test_a_repeat_makes_no_second_secret_and_does_not_overtake_the_first(operator, monkeypatch):
    url = reverse("vidima:tokens")
    form = drawn(operator, url, label="nightly", lifetime="90")
    assert operator.post(url, form).context["made"]
    assertContains(operator.post(url, form, follow=True), "shown only once")

    monkeypatch.setattr(submissions, "WAIT_SECONDS", -1)
    Submission.objects.update(answer="")
    assertContains(operator.post(url, form), "was not run a second time", status_code=409)
    assert Token.objects.count() == 1
