import os
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from vidima.cli import main

pytestmark = pytest.mark.sqlite

PAYOUT = str(Path(__file__).parents[2] / "vidima" / "processes" / "flows" / "payout.py")


@pytest.fixture
def check(monkeypatch, configure):
    """With no access to a database."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    configure(flows=("vidima.examples.release", "vidima.examples.support"))
    return lambda *args: CliRunner().invoke(main, ["check", *args], catch_exceptions=False)


def test_it_prints_paths_and_worst_cases_between_decisions(check):
    result = check("release", "--strict")

    assert result.exit_code == 0
    assert "From the start: 5 paths\n    START > plan > build > test [passed] > release_review\n" in result.stdout
    assert "At worst 10 visits; with every retry, 30 steps and 675 calls." in result.stdout
    assert "After release_review [approved]: 1 path\n    release > END\n" in result.stdout
    assert "support" not in result.stdout


def test_an_unguarded_effect_is_a_warning_or_under_strict_a_failure(check):
    lenient, strict = check(PAYOUT), check(PAYOUT, "--strict")

    assert "Warning: pay is not safe to repeat, and no gate guards it." in lenient.stdout
    assert (lenient.exit_code, strict.exit_code) == (0, 1)


def test_it_draws_svg_and_mermaid(check):
    words = set(ElementTree.fromstring(check("release", "--draw", "svg").stdout).itertext())
    assert {"plan", "build", "test", "release"} <= {word.lower() for word in words}

    lines = [line.strip() for line in check("release", "--draw", "mermaid").stdout.splitlines()]
    assert lines[0] == "flowchart TD"
    assert {'n4{{"release_review"}}', 'n5[["release"]]', 'n3 -->|"failed"| n2', 'n2 -.->|"visits"| n4'} <= set(lines)


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--draw", "svg"], "Say which flow to draw: release, support."),
        (["relase"], "The flows are: release, support."),
        (["release", "--version", "2"], "Version 2 is not loaded."),
        (["missing.py"], "could not be loaded"),
    ],
)
def test_a_refusal_says_why(check, arguments, why):
    result = check(*arguments)
    assert (bool(result.exit_code), result.stdout) == (True, "")
    assert why in result.stderr


def test_a_flow_that_cannot_load_fails_the_check_with_its_nodes_name(check, tmp_path):
    (tmp_path / "broken.py").write_text(Path(PAYOUT).read_text().replace("flow.chain(pay, notify, END)", ""))
    result = check(str(tmp_path / "broken.py"))
    assert result.exit_code == 1
    assert "pay has no way out" in result.stderr
