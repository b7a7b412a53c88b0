"""Roles within teams, and what follows a flow's team."""

import json
import re

import pytest
from django.test import Client

from audit.models import ThreadEntry
from review.accounts.actions import colleagues_of, named, set_roles
from review.accounts.sso import _roles_from
from review.actions import NotAllowed, decide
from review.claims import hand_over
from review.models import Mail, ReviewRequest
from review.notifications import _combine_notices
from tests.harness import pass_time, run
from tests.vidima.api.callers import Caller, problem
from tests.vidima.cli.conftest import vidima  # noqa: F401
from tests.workflow.teams.offices import Bill, bills
from vidima import Flow
from vidima.models import Message, Webhook
from vidima.settings import openid_provider
from workflow.errors import FlowError, Refused
from workflow.machine.enums import PROGRAM, Actor
from workflow.models import Thread
from workflow.runtime.registry import forget_added_flows
from workflow.store.queries import flow_teams, register
from workflow.web import event_stream
from workflow.web.permissions import grants_of

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def threads():
    """One that waits for review in finance, in support, and in no team."""
    teams = {"fin": "finance", "sup": "support", "old": None}
    return {word: run(bills(word, team), text=f"{word}-secret") for word, team in teams.items()}


def flows_in(response):
    return set(re.findall(r"(fin|sup|old)_bills", response.getvalue().decode()))


def request_of(thread):
    return ReviewRequest.objects.get(thread_id=thread.id)


def call_tool(program, tool=None, **arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call" if tool else "tools/list"}
    body = json.dumps(message | {"params": {"name": tool, "arguments": arguments} if tool else {}})
    headers = {"Authorization": f"Bearer {program.secret}", "Accept": "application/json, text/event-stream"}
    return Client().post("/mcp", body, "application/json", headers=headers).json()


def test_a_role_covers_its_team_and_a_role_with_no_team_covers_the_flows_with_none(threads, person, client_of):
    expected = {"": {"old"}, "@finance": {"fin"}, "@*": {"fin", "sup", "old"}, "@new": set()}
    for team, flows in expected.items():
        user = person(f"user{len(team)}", f"operator{team}", f"reviewer{team}", f"auditor{team}")
        client, program = client_of(user), Caller(user)
        for url in ("/", "/review/", "/audit/", "/audit/costs/"):
            assert ((page := client.get(url)).status_code, flows_in(page)) == (200, flows), (team, url)
        assert client.get("/").context["total"] == client.get("/review/").context["tabs"][0][2] == len(flows)
        assert client.get("/audit/").context["totals"]["count"] == len(flows)
        assert flows_in(program.get("threads")) == flows_in(metrics := program.get("metrics")) == flows
        assert re.findall(r"^vidima_open_requests\S+ (\d)", metrics.text, re.M) == [str(len(flows))] * bool(flows)
        assert ThreadEntry.objects.count() == 3  # a page of one team updates the index of all


@pytest.mark.sqlite
def test_a_role_in_one_team_gives_nothing_in_another_where_the_person_has_other_roles(threads, person, client_of):
    roles = ("operator@support", "auditor@support", "reviewer@support", "metadata_auditor@finance", "leads@finance")
    user = person("max", *roles)
    client, fin, sup = client_of(user), threads["fin"], threads["sup"]
    bills("lead", "finance", role="leads")
    assert flows_in(listed := client.get("/audit/")) == {"fin", "sup"}
    assert "fin-secret" not in listed.text + client.get(f"/audit/threads/{fin.id}/").text
    assert "sup-secret" in client.get(f"/audit/threads/{sup.id}/").text
    assert client.get("/audit/export/?rows=threads-with-content&format=csv").status_code == 403
    problem(Caller(user).get(f"threads/{fin.id}/bundle"), 403)
    assert Caller(user).get(f"threads/{sup.id}/bundle").status_code == 200
    assert flows_in(client.get("/review/")) == flows_in(Caller(user).get("requests")) == {"sup"}
    assert client.get(f"/review/{request_of(fin).id}/").status_code == 403
    assert client.post(f"/threads/{fin.id}/cancel/", {"reason": "Mine."}).status_code == 404
    assert client.post(f"/threads/{sup.id}/cancel/", {"reason": "Mine."}).status_code == 302
    assert (fin.status, sup.status) == ("waiting_for_human_review", "cancelled")


@pytest.mark.sqlite
def test_a_teams_auditor_is_not_told_of_a_members_roles_in_other_teams(person, client_of):
    set_roles(person("max"), ["operator@support", "reviewer@mergers", "auditor@*"], by=Actor("command"))
    for team, shown in (("support", False), ("*", True)):
        client = client_of(person(f"auditor{len(team)}", f"auditor@{team}"))
        for url in ("/audit/registers/roles/", "/audit/registers/roles/export/?format=csv"):
            text = client.get(url).getvalue().decode()
            assert ("operator@support" in text, "auditor@*" in text, "mergers" in text) == (True, True, shown)


@pytest.mark.sqlite
def test_only_a_teams_reviewers_decide_and_are_told(threads, person):
    teams = {"fay": "@finance", "sam": "@support", "olga": "", "eve": "@*"}
    people = {name: person(name, f"reviewer{team}", email=f"{name}@example.test") for name, team in teams.items()}
    pass_time(minutes=3)
    _combine_notices()
    told = {mail.address[:3]: set(re.findall(r"(\w+)_bills", mail.body)) for mail in Mail.objects.all()}
    assert told == {"fay": {"fin"}, "sam": {"sup"}, "olg": {"old"}, "eve": {"fin", "sup", "old"}}

    request = request_of(threads["fin"])
    answer = {"outcome": "approved", "manifest_digest": request.manifest_digest, "authenticated": "password"}
    for outsider in (people["sam"], people["olga"]):
        with pytest.raises(NotAllowed):
            decide(request, by=outsider, **answer)
        with pytest.raises(Refused):
            hand_over(request, by=people["fay"], to=outsider)
    assert decide(request, by=people["fay"], **answer).final


def test_a_teams_auditor_sees_who_read_its_threads(threads, person, client_of):
    everywhere, fay = client_of(person("eve", "auditor@*")), client_of(person("fay", "auditor@finance"))
    olga = client_of(person("olga", "auditor"))
    for thread in threads.values():
        everywhere.get(f"/threads/{thread.id}/")
    for client in (everywhere, fay, olga):
        client.get("/audit/")
    for client, word in ((fay, "fin"), (olga, "old")):
        page = client.get("/audit/readings/")
        assert {each for each, thread in threads.items() if str(thread.id) in page.text} == {word}
        assert len(page.context["page"].rows) == 2


def test_a_teams_auditor_sees_that_someone_of_every_team_listed_its_threads_alone(threads, person, client_of):
    everywhere = client_of(person("eve", "auditor@*", "operator@*"))
    for url in ("/audit/?flow=fin_bills", "/audit/search/?q=fin-secret", "/flows/fin_bills/"):
        assert "fin-secret" in everywhere.get(url).text
    for name, role, count in (("fay", "auditor@finance", 3), ("sam", "auditor@support", 0), ("olga", "auditor", 0)):
        assert len(client_of(person(name, role)).get("/audit/readings/").context["page"].rows) == count


def test_a_webhook_gets_the_events_of_its_team_alone(person, client_of):
    flows = [bills("fin", "finance"), bills("old", None)]
    form = {"url": "https://example.test/", "events": ["thread.failed"]}
    admins = {team: client_of(person(f"admin{len(team)}", f"admin{team}")) for team in ("", "@finance", "@*")}
    for team, refused in (("", ["@finance", "fin_bills", "@*"]), ("@finance", ["", "old_bills", "@*"]), ("@*", [])):
        for flow in refused:
            assert admins[team].post("/webhooks/", form | {"flow": flow}).status_code == 422
        assert admins[team].post("/webhooks/", form | {"flow": team}).status_code == 200
    for flow in flows:
        run(flow, text="fails")
    sent = {(each.webhook.flow, json.loads(each.body)["data"]["flow"]) for each in Message.objects.all()}
    assert sent == {("", "old_bills"), ("@finance", "fin_bills"), ("@*", "old_bills"), ("@*", "fin_bills")}
    assert admins[""].get(f"/webhooks/{Webhook.objects.get(flow='@*').id}/").status_code == 404


@pytest.mark.sqlite
def test_mcp_and_the_api_start_and_show_only_the_callers_teams(threads, person):
    program, fin = Caller(person("bot", "operator@support", "auditor@finance")), threads["fin"]
    starts = [tool["name"] for tool in call_tool(program)["result"]["tools"] if tool["name"].startswith("start")]
    assert starts == ["start_sup_bills"]
    assert call_tool(program, "start_old_bills") == call_tool(program, "start_nothing")
    assert call_tool(program, "start_fin_bills")["result"]["isError"]
    assert not call_tool(program, "get_thread", thread_id=str(fin.id))["result"]["isError"]
    assert "old_bills" not in str(call_tool(program, "list_threads"))
    hidden = [("get_thread", threads["old"], {}), ("get_thread", threads["old"], {"wait_seconds": 1})]
    for tool, thread, more in [
        *hidden,
        ("cancel_thread", fin, {}),
        ("send_value", fin, {"wait": "receipt", "value": ""}),
    ]:
        answer = call_tool(program, tool, thread_id=str(thread.id), **more)
        assert answer["result"]["content"][0]["text"] == f"There is no thread {thread.id}."
    assert problem(program.post("threads", {"flow": "fin_bills"}), 422).endswith("The flows are: sup_bills.")
    assert Thread.objects.count() == 3
    assert program.post("threads", {"flow": "sup_bills"}).status_code == 201


@pytest.mark.sqlite
def test_an_open_stream_ends_when_its_reader_leaves_the_team(threads, person, monkeypatch):
    monkeypatch.setattr(event_stream, "RECHECK_SECONDS", 0)
    program, thread = Caller(person("bot", "operator@finance")), threads["fin"]
    stream = iter(program.get(f"threads/{thread.id}/events"))
    assert b"waiting_for_human_review" in next(stream)
    set_roles(program.user, ["operator@support"], by=PROGRAM)
    thread.decide("rejected", comment="No.")
    assert list(stream) == []


def test_threads_go_with_their_flow_to_its_newest_versions_team_and_stay_there(person, client_of):
    thread = run(first := bills("fin", None))
    clients = {team: client_of(person(f"user{len(team)}", f"operator{team}")) for team in ("", "@finance", "@sales")}

    def readers():
        return [team for team, client in clients.items() if client.get(f"/threads/{thread.id}/").status_code == 200]

    assert readers() == [""]
    assert bills("fin", "finance").graph.fingerprint == first.graph.fingerprint
    assert readers() == ["@finance"]
    bills("fin", "sales", version=2)
    register(first)
    forget_added_flows()
    assert (readers(), flow_teams()) == (["@sales"], {"fin_bills": "sales"})


@pytest.mark.sqlite
def test_only_an_admin_outside_the_teams_manages_accounts(threads, person, client_of):
    fay, ada = person("fay", "admin@finance"), client_of(person("ada", "admin"))
    token = Caller(person("bot", "operator@support"), label="of-support").token
    assert client_of(fay).get("/people/").status_code == 403
    assert (token.label in client_of(fay).get("/tokens/").text, token.label in ada.get("/tokens/").text) == (
        False,
        True,
    )
    form = {"save": "", "username": "new", "password": "a long test password", "roles": ["auditor@*", "admin@support"]}
    assert ada.post("/people/add/", form).status_code == 302
    assert grants_of(named("new")) == {"auditor@*", "admin@support"}
    assert {each.username for each in ada.get("/people/?q=support").context["page"].rows} == {"bot", "new"}


@pytest.mark.sqlite
def test_the_command_and_sign_on_groups_give_roles_within_teams(vidima, monkeypatch):  # noqa: F811
    bills("fin", "finance")
    options = ("--role", "operator", "--role", "auditor", "--team", "Finance", "--password-stdin")
    added = vidima("user", "add", "fay", *options, input="a long test password\n")
    assert added.output == "Added fay, as operator@finance and auditor@finance.\n"
    assert "No flow belongs to the team fnance" in vidima("user", "roles", "fay", "--role", "admin@fnance").stderr
    vidima("user", "roles", "fay", "--role", "auditor", "--team", "*")
    for team in ("", "two words", "a@b"):
        assert "is not a role within a team" in vidima("user", "roles", "fay", "--role", "admin", "--team", team).stderr
    assert vidima("user", "list").output == "fay\topen\tauditor@*\n"

    for name, value in {"URL": "https://id.example.test", "CLIENT_ID": "c", "ROLES": "ap=operator@finance"}.items():
        monkeypatch.setenv(f"VIDIMA_OIDC_{name}", value)
    set_roles(
        named("fay"),
        _roles_from({"groups": ["ap"]}, openid_provider()["openid_connect"]["APPS"][0]["settings"]),
        by=PROGRAM,
    )
    assert grants_of(named("fay")) == {"operator@finance"}


@pytest.mark.sqlite
def test_a_flow_has_a_plain_team_name_and_calls_only_flows_of_its_team():
    for team in ("", "*", "Finance", "a@b", 3):
        with pytest.raises(FlowError, match="cannot be its team"):
            Flow("bills", Bill, team=team)
    parent = Flow("bills", Bill, team="finance")
    parent.call("same", Flow("child", Bill, team="finance"))
    for team in (None, "support"):
        with pytest.raises(FlowError, match="cannot call child"):
            parent.call("other", Flow("child", Bill, team=team))


@pytest.mark.sqlite
def test_a_reviewer_of_every_team_is_a_colleague_of_each_teams_reviewers(threads, person):
    roles = {"all": "reviewer@*", "fin": "reviewer@finance", "none": "reviewer", "otto": "operator@finance"}
    users = {name: person(name, role) for name, role in roles.items()}
    found = {name: [each.username for each in colleagues_of(users[name])] for name in ("all", "fin")}
    assert found == {"all": ["fin", "none"], "fin": ["all"]}
