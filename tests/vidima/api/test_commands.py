import json

import pytest
from click.testing import CliRunner
from django.test import Client

from tests import harness
from tests.vidima.api.test_threads import Parcel
from vidima import END, START, Flow
from vidima.cli import main

pytestmark = pytest.mark.django_db(transaction=True)


def vidima(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def test_a_token_is_added_listed_and_revoked(person):
    person("otto", "operator")
    assert "no account named olga" in vidima("token", "add", "olga").stderr
    secret = vidima("token", "add", "Otto", "--label", "the shop", "--days", 1).stdout.strip()
    program = Client(headers={"Authorization": f"Bearer {secret}"})
    assert program.get("/api/v1/flows").status_code == 200
    (listed,) = json.loads(vidima("token", "list", "--json").stdout)
    assert (listed["account"], listed["last_four"], listed["standing"]) == ("otto", secret[-4:], "active")
    assert listed["expires_at"] > listed["last_used_at"]
    assert [vidima("token", "revoke", listed["id"]).exit_code for _ in range(2)] == [0, 1]
    assert program.get("/api/v1/flows").status_code == 401
    assert "revoked" in vidima("token", "list").stdout


def test_send_brings_a_value_once_for_a_key():
    flow = Flow("parcel", Parcel)
    flow.chain(START, flow.wait("scanned", into=Parcel.scans), END)
    thread = harness.run(flow)
    assert "not JSON" in vidima("send", thread.id, "scanned", "--value", "seven").stderr
    assert "valid integer" in vidima("send", thread.id, "scanned", "--value", '"seven"').stderr
    said = [vidima("send", thread.id, "scanned", "--value", 7, "--key", "a").stderr for _ in range(2)]
    assert said[0] == "Sent.\n" and "nothing was sent" in said[1]
    harness.work()
    assert (thread.status, thread.state["scans"]) == ("completed", [7])
