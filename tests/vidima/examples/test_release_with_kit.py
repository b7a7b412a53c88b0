"""The release example, tested with no database, broker or settings."""

import json
from urllib.request import urlopen

from vidima.examples.release import BUILD, PLAN, Miss, Release, flow
from vidima.testing import REAL, Scenario, check_recovery, run_flow

BUILDER = {PLAN: REAL, BUILD: REAL, "write_file": REAL}


def test_a_package_that_keeps_failing_its_tests_goes_to_a_person():
    thread = run_flow(flow, script=BUILDER | {"run_tests": [Miss(given="A b", expected="a-b", got="A b")]})
    assert (thread.path.count("build"), thread.current_nodes) == (4, ["release_review"])
    assert not thread.state.tests.allowed


def test_no_crash_loses_or_repeats_a_release(service):
    scenario = Scenario(
        script=BUILDER | {"run_tests": []},
        play=lambda thread: thread.approve(),
        count=lambda: {"releases": len(json.load(urlopen(f"{service.url}/releases")))},
        effects={"releases": 1},
        ignore=[Release.release_number],
    )
    recovery = check_recovery(flow, scenario)
    assert [str(crash.spot) for crash in recovery.crashes if crash.outcome == "waits for reconciliation"] == [
        "after committing a claim of release",
        "before the code of release",
    ]
