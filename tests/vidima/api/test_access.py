"""Every operation in the OpenAPI document, against each role and against nobody; then tokens and limits."""

import multiprocessing
import re
import uuid
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connections
from django.test import Client

from tests.vidima.api.callers import Caller, problem
from vidima.api import urls
from vidima.api.auth import take_call
from vidima.api.urls import api
from vidima.models import Token
from vidima.tokens import revoke_token
from workflow.machine.enums import PROGRAM
from workflow.models import Event
from workflow.store import clock
from workflow.web.permissions import ROLES

READERS = {"operator", "auditor", "admin"}
# Written out, so that opening an operation to another role is a change to this table too.
WHO_MAY = {
    "start_thread": {"operator"},
    "cancel_thread": {"operator"},
    "retry_thread": {"operator"},
    "send_to_wait": {"operator"},
    "list_threads": READERS,
    "get_thread": READERS,
    "list_steps": READERS,
    "follow_thread": READERS,
    "list_flows": READERS,
    "get_flow": READERS,
    "get_metrics": READERS | {"metadata_auditor"},
    "get_bundle": {"auditor", "metadata_auditor"},
    "get_file": READERS | {"reviewer"},
    "list_requests": {"reviewer"},
    "get_request": {"reviewer"},
    "decide_request": {"reviewer"},
}
OPERATIONS = {
    operation["operationId"]: (method.upper(), re.sub(r"{\w+}", str(uuid.uuid4()), path))
    for path, methods in api.get_openapi_schema()["paths"].items()
    for method, operation in methods.items()
}


def test_the_table_covers_every_route():
    assert set(OPERATIONS) == set(WHO_MAY)
    assert {route.name for route in urls.urlpatterns} - set(WHO_MAY) == {"api-root", "reference", "openapi-json", None}


def test_each_operation_admits_its_roles_and_no_other(caller):
    callers = [({role}, caller(role, role)) for role in ROLES]
    callers += [(set(), caller("roleless")), (set(), caller("root", is_superuser=True, is_staff=True))]
    for name, (method, url) in OPERATIONS.items():
        for held, program in callers:
            status = program.call(method, f"{url}?content=false").status_code
            assert status in ((200, 404, 422) if held & WHO_MAY[name] else (403,)), (name, held)


def test_no_operation_opens_without_a_token_even_to_a_session(person, client_of):
    for client in (Client(), client_of(person("ada", *ROLES))):
        for method, url in OPERATIONS.values():
            response = client.generic(method, url)
            assert "Bearer" in problem(response, 401)
            assert response["WWW-Authenticate"] == "Bearer"


def test_a_token_stops_when_it_is_revoked_or_expires_or_its_account_closes(operator):
    brief, revoked = Caller(operator.user, lifetime=timedelta(days=1)), Caller(operator.user)
    assert [each.get("threads").status_code for each in (operator, brief, revoked)] == [200] * 3
    revoke_token(revoked.token, by=PROGRAM)
    clock.shift += timedelta(days=1)
    assert problem(revoked.get("threads"), 401) == "This token is revoked."
    assert problem(brief.get("threads"), 401) == "This token is expired."
    assert operator.get("threads").status_code == 200
    operator.user.is_active = False
    operator.user.save()
    assert "closed" in problem(operator.get("threads"), 401)


def test_a_token_loses_a_role_with_its_account(operator):
    operator.user.groups.clear()
    assert "operator" in problem(operator.get("threads"), 403)


def test_the_secret_is_stored_nowhere_and_its_digest_opens_nothing(operator):
    revoke_token(Caller(operator.user).token, by=PROGRAM)
    assert [event.kind for event in Event.objects.order_by("seq")] == ["token.made", "token.made", "token.revoked"]
    assert operator.secret[7:-4] not in str([*Token.objects.values(), *Event.objects.values()])
    operator.secret = operator.token.digest
    assert "not known" in problem(operator.get("threads"), 401)


def test_an_account_past_its_rate_is_told_how_long_to_wait(operator, caller, configure):
    configure(api_calls_per_minute=2)
    assert [operator.get("flows").status_code for _ in range(2)] == [200, 200]
    refused = Caller(operator.user).get("flows")  # a second token is no way round
    assert "2 calls a minute" in problem(refused, 429)
    assert 1 <= int(refused["Retry-After"]) <= 30
    assert caller("olga", "operator").get("flows").status_code == 200


def test_the_allowance_comes_back_evenly(person, monkeypatch):
    otto, now = person("otto"), datetime(2030, 1, 1, tzinfo=UTC)
    monkeypatch.setattr(clock, "now", lambda: now)
    assert [take_call(otto, per_minute=3) for _ in range(5)] == [0, 0, 0, 20, 20]
    now += timedelta(seconds=20)
    assert [take_call(otto, per_minute=3) for _ in range(2)] == [0, 20]


def test_processes_that_call_at_once_share_one_allowance(operator, monkeypatch):
    now, forking = clock.now(), multiprocessing.get_context("fork")
    monkeypatch.setattr(clock, "now", lambda: now)
    together, waits = forking.Barrier(3), forking.SimpleQueue()

    def call():
        together.wait(60)
        waits.put([take_call(operator.user, per_minute=20) for _ in range(15)])

    connections.close_all()
    processes = [forking.Process(target=call) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3
    assert sum(waits.get().count(0) for _ in processes) == 20


def test_a_body_past_the_limit_is_refused(operator, refunds, configure):
    configure(max_request_bytes=1000)
    assert "1,000 bytes" in problem(operator.post("threads", {"flow": "refunds", "input": {"text": "x" * 1000}}), 413)


@pytest.mark.parametrize("path", ["nothing", "threads/", "threads/12"])
def test_an_unknown_address_is_a_problem_too(operator, path):
    assert "no such address" in problem(operator.post(path), 404)


def test_a_wrong_method_names_the_right_ones(operator):
    response = operator.call("DELETE", "threads")
    problem(response, 405)
    assert set(response["Allow"].split(", ")) == {"GET", "POST"}
