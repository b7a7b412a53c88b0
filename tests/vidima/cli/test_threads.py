import getpass
import json
import re
from datetime import timedelta
from decimal import Decimal
from itertools import count

import pytest

from tests.harness import work
from tests.workflow.files.invoices import LARGE, Invoices, digest
from vidima import END, START, Flow, Input, Replace, State
from workflow.actions import start_row
from workflow.models import Thread
from workflow.runtime.registry import add_flow
from workflow.store import clock


class Letter(State):
    text: Input[str]
    amount: Input[Decimal] = Input(Decimal(0))
    loud: Replace[str]


@pytest.fixture(autouse=True)
def shout():
    flow = Flow("shout", Letter)

    @flow.pure(writes=[Letter.loud])
    def upper(letter, ctx):
        return Letter.loud.set(letter.text.upper())

    flow.chain(START, upper, END)
    add_flow(flow)


def start_file(vidima, content, *args):
    return vidima("start", "shout", "--file", "-", *args, input=content)


def test_a_thread_is_started_listed_and_shown(vidima):
    id = vidima("start", "shout", "--input", '{"text": "héllo"}').stdout.strip()
    work()

    (listed,) = json.loads(vidima("list", "--json").stdout)
    shown = json.loads(vidima("show", id, "--json").stdout)
    assert (listed["id"], listed["status"], listed["branch_path"]) == (id, "completed", ["upper"])
    assert shown.items() >= listed.items()
    assert shown["state"] == {"text": "héllo", "amount": "0", "loud": "HÉLLO"}
    assert vidima("list").stdout.splitlines()[1].split()[:3] == [id, "shout", "completed"]
    assert '"HÉLLO"' in vidima("show", id).stdout
    assert json.loads(vidima("list", "--json", "--status", "failed").stdout) == []
    assert Thread.objects.values_list("started_by", "started_by_name", "bulk").get() == (
        "command",
        getpass.getuser(),
        False,
    )


def test_a_threads_text_cannot_steer_the_terminal(vidima):
    id = vidima("start", "shout", "--input", json.dumps({"text": "\x1b[2J\x9b\u202e"})).stdout.strip()
    for args in ([], ["--json"]):
        assert not {"\x1b", "\x9b", "\u202e"} & set(vidima("show", id, *args).stdout)
    vidima("cancel", id, "--reason", "\x9b2J")
    assert "\\x9b2J" in vidima("cancel", id, "--reason", "again").stderr


def test_a_file_starts_its_rows_in_order_and_names_what_it_ignores(vidima):
    result = start_file(vidima, "Text,category\n" + "".join(f"row {n},x\n" for n in range(30)))
    texts = [json.loads(vidima("show", id, "--json").stdout)["state"]["text"] for id in result.stdout.split()[::29]]
    assert texts == ["row 0", "row 29"]
    assert "not inputs of shout: category" in result.stderr
    assert Thread.objects.filter(bulk=True).count() == 30


def test_a_file_with_a_bad_row_starts_nothing(vidima):
    result = start_file(vidima, "text,amount\na,1\nb,much\n")
    assert (result.exit_code, result.stdout, Thread.objects.count()) == (1, "", 0)
    assert "Line 3: amount: 'much' is not a number" in result.stderr


def test_with_the_same_key_a_sorted_and_longer_file_starts_only_its_new_rows(vidima):
    a, twin, b = start_file(vidima, "text,amount\na,18.40\na,18.40\nb,1\n", "--key", "may").stdout.split()
    again = start_file(vidima, "amount;text\n1;b\n2;new\n18,4;a\n18,4;a\n", "--key", "may").stdout.split()
    assert (again[0], *again[2:]) == (b, a, twin)
    assert Thread.objects.count() == 4
    assert start_file(vidima, "text,amount\nb,1\n", "--key", "june").stdout.strip() != b


def test_waiting_ends_with_a_tally(vidima):
    start_file(vidima, "text\na\nb\n", "--key", "k")
    work()
    result = start_file(vidima, "text\na\nb\n", "--key", "k", "--wait")
    assert "2/2" in result.stderr
    assert result.stderr.endswith("2 completed\n")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["start", "shout"], "either --input or --file"),
        (["start", "whisper", "--input", "{}"], "The flows are: shout"),
        (["start", "shout", "--input", "{text}"], "not JSON"),
        (["start", "shout", "--input", "[" * 100_000], "not JSON"),
        (["start", "shout", "--input", "[]"], "must be a JSON object"),
        (["start", "shout", "--input", "{}"], "text"),
        (["start", "shout", "--input", '{"text": "a", "tone": 1}'], "tone"),
        (["start", "shout", "--file", "missing.csv"], "missing.csv"),
        (["start", "shout", "--attach", "text=~$draft.docx"], "No such file"),
        (["list", "--limit", 10**20], "--limit"),
        (["show", "nonsense"], "nonsense"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_is_a_message_and_starts_nothing(vidima, args, message):
    result = vidima(*args)
    assert result.exit_code != 0
    assert message in result.stderr
    assert (result.stdout, Thread.objects.count()) == ("", 0)


def test_a_batch_that_is_interrupted_and_sent_again_starts_each_row_once(vidima, monkeypatch):
    content, calls = "text\n" + "same\n" * 30, count(1)

    def until_interrupted(*args, **options):
        if next(calls) == 28:
            raise KeyboardInterrupt
        return start_row(*args, **options)

    monkeypatch.setattr("workflow.batches.actions.start_row", until_interrupted)
    first = start_file(vidima, content, "--key", "may")
    assert (first.exit_code, len(first.stdout.split()), Thread.objects.count()) == (1, 25, 25)
    clock.shift += timedelta(minutes=2)
    assert "interrupted" in vidima("batch", "list").stdout

    again = start_file(vidima, content, "--key", "may").stdout.split()
    assert (again[:25], len(set(again)), Thread.objects.count()) == (first.stdout.split(), 30, 30)
    (batch,) = json.loads(vidima("batch", "list", "--json").stdout)
    assert (batch["status"], batch["counts"]) == ("running", {"running": 30})


def test_a_batch_is_shown_exported_and_cancelled(vidima, tmp_path):
    result = start_file(vidima, "Message,amount\na,1\nb,much\n", "--skip-bad-rows", "--column", "text=Message")
    assert "Line 3: amount" in result.stderr
    batch = re.search(r"Batch (\S+)", result.stderr)[1]
    assert vidima("batch", "cancel", batch, "--reason", "wrong file").stdout == "cancelled\n"
    assert "already cancelled" in vidima("batch", "cancel", batch, "--reason", "again").stderr
    assert json.loads(vidima("batch", "show", batch, "--json").stdout)["counts"] == {"cancelled": 1, "skipped": 1}
    assert "skipped" in vidima("batch", "show", batch).stdout

    vidima("batch", "results", batch, "--out", tmp_path / "results.jsonl")
    first, second = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert (first["thread"], first["state"]["text"], second["thread"]) == (result.stdout.strip(), "a", None)
    assert "There is no batch" in vidima("batch", "show", "nonsense").stderr


def test_files_are_attached_to_one_thread(vidima, tmp_path):
    Invoices()
    (path := tmp_path / "a=b.pdf").write_bytes(LARGE)
    id = vidima("start", "invoices", "--attach", f"scan={path}", "--attach", f"pages.0={path}").stdout.strip()
    state = json.loads(vidima("show", id, "--json").stdout)["state"]
    assert [(file["name"], file["sha256"]) for file in (state["scan"], *state["pages"])] == [
        ("a=b.pdf", digest(LARGE))
    ] * 2
