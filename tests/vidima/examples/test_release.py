import hashlib
import json
from pathlib import Path
from urllib.request import urlopen

import pytest

from review.models import UnknownOutcome
from tests.harness import run
from tests.servers import wait_until
from tests.workflow.recovery.acts import APPROVE_ALL
from vidima.examples.release import Example, flow, run_tests
from vidima.examples.services import client
from workflow.store import blobs
from workflow.workspaces import Repository


def releases(service):
    return json.load(urlopen(f"{service.url}/releases"))


def test_killed_in_its_first_test_it_is_built_twice_approved_and_released_once(installation, service):
    installation.use_flows(Path(__file__).parents[2] / "workflow" / "recovery" / "flows" / "killed_release.py")
    installation.environment["VIDIMA_EXAMPLE_SERVICES_URL"] = service.url
    installation.migrate()
    installation.spawn("worker", "--pool", "prefork", "--workers", 1)
    installation.spawn("sweeper")
    thread = installation.start("release", {}, "--wait")
    assert installation.query("SELECT status FROM vidima_workflow_thread") == [("waiting_for_human_review",)]
    assert releases(service) == []

    installation.run_python(APPROVE_ALL)
    wait_until(lambda: releases(service), "the release")
    installation.wait_until_settled()

    shown = installation.show(thread)
    assert [(step["node"], step["status"]) for step in shown["steps"]] == [
        ("plan", "completed"),
        ("build", "completed"),
        ("test", "crashed"),
        ("test", "completed"),
        ("build", "completed"),
        ("test", "completed"),
        ("release_review", "completed"),
        ("release", "completed"),
    ]
    assert [miss["got"] for miss in shown["state"]["misses"]] == ["crème-brûlée", "fish-&-chips,-twice!"]
    assert (shown["status"], shown["state"]["tests"]["allowed"]) == ("completed", True)
    assert [(each["package"], each["version"]) for each in releases(service)] == [("slugify", "1.0.0")]
    assert list(installation.home.glob("workspaces/*/checkouts/*")) == []


@pytest.mark.django_db(transaction=True)
def test_the_gate_shows_the_diff_of_what_is_then_released(service):
    thread = run(flow)
    shown = blobs.read_json(thread.id, thread.requests()[0].data["manifest"]["subject"]["ref"])
    thread.decide()

    source = Repository(thread.id).git("show", f"{shown['commit']}:slugify.py")
    assert "".join(f"+{line}\n" for line in source.splitlines()) in shown["diff"]
    assert [each["sha256"] for each in releases(service)] == [hashlib.sha256(source.encode()).hexdigest()]


@pytest.mark.django_db(transaction=True)
def test_a_package_that_keeps_failing_goes_back_three_times_and_then_to_a_person(service):
    thread = run(flow, contract=[{"given": "abc", "expected": "cba"}])

    assert thread.path == ["plan", *["build", "test"] * 4, "release_review"]
    assert thread.requests()[0].data["manifest"]["against_policy"]


@pytest.mark.django_db(transaction=True)
def test_a_registry_that_hangs_up_leaves_the_release_to_an_admin(service):
    client.hang_up_on_next_release("slugify")
    thread = run(flow)
    thread.decide()
    assert (thread.status, UnknownOutcome.objects.get().probe, releases(service)) == (
        "waiting_for_reconciliation",
        "nothing",
        [],
    )

    thread.settle("run_again")
    assert (thread.status, len(releases(service))) == ("completed", 1)


@pytest.mark.parametrize(
    ("source", "got"),
    [("def convert(:", "SyntaxError"), ("raise SystemExit", "did not run"), ("convert = len", "1")],
)
def test_a_broken_module_fails_its_tests(tmp_path, source, got):
    (tmp_path / "module.py").write_text(source)
    (miss,) = run_tests.function(tmp_path / "module.py", [Example(given="a", expected="1")])
    assert got in miss.got
