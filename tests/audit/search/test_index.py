from typing import Any

import pytest
from click.testing import CliRunner
from django.db import connection
from django.test.utils import CaptureQueriesContext
from pytest_django.asserts import assertContains, assertNotContains

from audit.log.sealer import seal
from audit.models import SearchEntry, SearchProgress
from audit.retention import erase_thread, place_hold
from audit.search import index
from audit.search.query import matching
from tests.audit.histories import ADMIN, waiting
from tests.harness import ADA, run, start
from vidima import END, START, Attachment, Flow, Input, Patch, Replace, State
from vidima.cli.threads import list_command
from vidima.tokens import make_token
from workflow.errors import Unverified
from workflow.models import Blob, Event, Thread

pytestmark = pytest.mark.django_db


class Note(State):
    text: Input[Any]
    answer: Replace[str]


notes = Flow("notes", Note)


@notes.pure(writes=[Note.answer])
def answer(note, ctx):
    return Note.answer.set("filler " * 2000 + f"answered{len(str(note.text))}")


notes.chain(START, answer, END)


def found(query, *, catch_up=True):
    assert not catch_up or index.catch_up()
    return set(matching(Thread.objects.all(), query).values_list("id", flat=True))


def readings():
    return list(Event.objects.filter(kind="content.read").order_by("seq").values_list("data", flat=True))


def test_inputs_results_and_comments_are_found_as_they_arrive():
    ticket, note = waiting("Zoë wants INV-2024-0042"), run(notes, text={"zoe@example.com": [4411]})
    assert found("ZOE") == {ticket.id, note.id}
    assert found("zoe inv-2024-0042 dear") == {ticket.id}
    assert found("4411 zoe@example.com answered27") == {note.id}
    assert found("zoe escalated") == found("zoe 4411 dear") == found("'\"*:&|\\") == set()

    ticket.decide("changes", comment="Escalated to Łukasz")
    place_hold(note.id, ADMIN, reason="claim 2291")
    assert found("wants escalated lukasz") == {ticket.id}
    assert found("2291 4411") == {note.id}
    assert SearchEntry.objects.count() == 2


def test_a_thread_is_found_by_its_id_even_once_erased():
    thread, other = run(notes, text="anna"), run(notes, text="anna")
    assert found(f"anna {str(thread.id)[:8]}") == found(str(thread.id).upper()) == {thread.id}
    erase_thread(thread.id, ADMIN, reason="asked")
    assert (found(str(thread.id)[:8]), found("anna")) == ({thread.id}, {other.id})


def test_the_sweeper_follows_the_log_with_as_many_queries_for_many_threads_as_for_one():
    index.catch_up()
    counts = []
    for threads in (1, 5):
        for _ in range(threads):
            start(notes, text="anna")
        seal()
        with CaptureQueriesContext(connection) as queries:
            index.index_sealed_threads()
        counts.append(len(queries))
    assert len(found("anna", catch_up=False)) == 6
    assert counts[0] == counts[1]


def test_words_far_apart_in_a_text_that_needs_several_entries():
    count = 2 * index.TOKENS_PER_ENTRY + 1
    thread = start(notes, text=" ".join(f"w{number}" for number in range(count)))
    run_on = " ".join(f"w{number}" for number in range(0, count, 2000))
    assert (found(run_on), found(f"{run_on} absent")) == ({thread.id}, set())
    place_hold(thread.id, ADMIN, reason="later")
    assert found(f"{run_on} later") == {thread.id}
    assert SearchEntry.objects.count() == 3


def test_a_common_word_and_a_backlog(monkeypatch):
    monkeypatch.setattr("audit.search.query.FEW", 1)
    monkeypatch.setattr(index, "_THREADS_PER_BATCH", 2)
    threads = [start(notes, text=text) for text in ("anna", "anna", "tom", "anna", "tom")]
    assert not index.catch_up(seconds=0)
    seal()
    assert not index.catch_up(seconds=0)
    assert found("anna") == {threads[number].id for number in (0, 1, 3)}


def test_a_file_is_found_by_its_name_alone():
    class Claim(State):
        scan: Input[Attachment]

    claims = Flow("claims", Claim)
    claims.chain(START, claims.pure(writes=[])(answer_nothing), END)
    thread = start(claims, scan=Attachment.of(b"inside " * 100, "text/plain", name="Meier-March.txt"))
    assert (found("meier-march"), found("inside")) == ({thread.id}, set())
    assert len(SearchEntry.objects.get().tokens.split()) < 10


def answer_nothing(claim, ctx):
    return Patch()


def test_altered_content_stops_no_other_search():
    altered, intact = start(notes, text="anna"), start(notes, text="anna")
    Blob.objects.filter(chain=altered.id).update(body=b"{")
    assert found("anna") == {intact.id}


def test_an_index_that_was_made_with_another_secret_is_built_again():
    thread = run(notes, text="anna")
    seal()
    index.catch_up()
    SearchProgress.objects.update(key_check="another")
    SearchEntry.objects.update(tokens="stale")
    assert found("anna") == {thread.id}


@pytest.mark.parametrize("meanwhile", ["erased", "indexed"])
def test_a_thread_that_changes_between_reading_and_writing(meanwhile, monkeypatch):
    thread, write = run(notes, text="anna"), index._write

    def late(tokens):
        monkeypatch.setattr(index, "_write", write)
        erase_thread(thread.id, ADMIN, reason="asked") if meanwhile == "erased" else index.catch_up()
        return write(tokens)

    monkeypatch.setattr(index, "_write", late)
    index.catch_up()
    assert SearchEntry.objects.count() == (meanwhile == "indexed")


def test_verification_finds_an_erased_thread_in_the_index():
    thread = run(notes, text="anna")
    erase_thread(thread.id, ADMIN, reason="asked")
    index.check_erased_are_gone()
    SearchEntry.objects.create(thread_id=thread.id, seq=1, tokens="back")
    with pytest.raises(Unverified, match="search index"):
        index.check_erased_are_gone()


def test_the_page_the_api_and_the_command_agree_and_each_is_recorded(person, client_of, client, monkeypatch):
    thread, other = run(notes, text="x " * 3000 + "<b>Quirinus</b> paid"), run(notes, text="tom")
    operator = person("olga", "operator")
    page = client_of(operator).get("/audit/search/", {"q": "quirinus"})
    assertContains(page, '<mark class="match"><bdi>&lt;b&gt;Quirinus&lt;/b&gt;</bdi></mark>')
    assertNotContains(page, str(other.id))
    assertNotContains(page, "Erase what was found")
    assertContains(client_of(operator).get("/audit/search/", {"q": "a" * 201}), "at most 200", status_code=400)

    headers = {"Authorization": f"Bearer {make_token(operator, by=ADA).secret}"}
    answer = client.get("/api/v1/threads", {"q": "QUIRINUS", "flow": "notes"}, headers=headers).json()
    assert [each["id"] for each in answer["items"]] == [str(thread.id)]
    assert client.get("/api/v1/threads", {"q": "nobody\0"}, headers=headers).json()["items"] == []

    monkeypatch.setattr("vidima.cli.base.join_site", lambda: None)
    printed = CliRunner().invoke(list_command, ["--search", "quirinus"], catch_exceptions=False).stdout
    assert str(thread.id) in printed and str(other.id) not in printed

    searches = [each["threads"] for each in readings() if each["page"] == "search"]
    assert searches == [[str(thread.id)], [str(thread.id)], [], [str(thread.id)]]
    assert "quirinus" not in repr(readings()).lower()


def test_a_search_finds_and_erases_only_within_the_team_but_indexes_for_all(person, client_of):
    payables = Flow("payables", Note, team="finance")
    payables.chain(START, payables.pure(writes=[])(answer_nothing), END)
    theirs, other = run(payables, text="anna"), run(notes, text="anna")
    seal()
    admin = client_of(person("fay", "admin@finance"))
    for page in ("/audit/search/", "/audit/search/erase/"):
        assertContains(response := admin.get(page, {"q": "anna"}), str(theirs.id))
        assertNotContains(response, str(other.id))
    assertContains(admin.get("/audit/search/", {"q": str(other.id)}), "No thread matches")
    assert found("anna", catch_up=False) == {theirs.id, other.id}


def test_each_role_has_a_box_for_what_it_may_read(person, client_of):
    thread = run(notes, text="anna")
    boxes = {"admin": "/audit/search/", "metadata_auditor": "/audit/search/ids/", "reviewer": "/review/"}
    clients = {role: client_of(person(role, role)) for role in boxes}
    for role, action in boxes.items():
        assertContains(clients[role].get("/", follow=True), f'role="search" action="{action}"')
    assertContains(clients["metadata_auditor"].get("/audit/search/ids/", {"q": "anna"}), "No thread matches")
    by_id = clients["metadata_auditor"].get("/audit/search/ids/", {"q": str(thread.id)[:8]})
    assertContains(by_id, str(thread.id))
    assertNotContains(by_id, "anna")
