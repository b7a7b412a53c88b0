import subprocess

import pytest
from click.testing import CliRunner
from django.db import connection
from pytest_django.asserts import assertContains

from audit import customers
from audit.customers import erase_found, plan_erasure
from audit.integrity.database import verify_now
from audit.log.sealer import seal
from audit.models import SearchEntry
from audit.retention import place_hold
from audit.search.index import hasher
from tests.audit.histories import ADMIN, finished, reconciled, waiting
from tests.audit.retention.test_erasure import MARKER, places_with
from tests.audit.search.test_index import answer_nothing, found, notes
from tests.harness import ADA, run, work
from tests.workflow.batches.test_uploads import upload
from tests.workflow.children.trips import trips
from vidima import END, START, Flow, Input, State
from vidima.cli.audit import erase_command
from workflow.batches.actions import feed_batches
from workflow.errors import Refused
from workflow.models import Batch, Event, Thread
from workflow.runtime.registry import add_flow
from workflow.signing.envelopes import verified_statement
from workflow.signing.keys import keyring

pytestmark = pytest.mark.django_db
PAGE = "/audit/search/erase/?q={}".format


class Letter(State):
    text: Input[str]


def erased():
    return set(Thread.objects.exclude(erased_at=None).values_list("id", flat=True))


def confirm(client, query, preview, **changes):
    plan = preview.context["plan"]
    form = {"seen": plan.digest, "thread": [str(top.id) for top in plan.erasable], "reason": "Request 4411"}
    return client.post(PAGE(query), form | changes)


def in_database_files(text):
    # By another process: if this one opened and closed the file, it would lose its locks.
    path = connection.settings_dict["NAME"]
    return text.encode() in subprocess.run(["cat", path, f"{path}-wal"], capture_output=True, check=True).stdout


def test_a_customers_words_are_left_in_no_table_index_or_file(transactional_db, person, client_of):
    letters = Flow("letters", Letter)
    letters.chain(START, letters.pure(writes=[])(answer_nothing), END)
    add_flow(letters)
    admin = client_of(person("ada", "admin", "operator"))
    kept, theirs = finished("somebody else"), [reconciled(MARKER), finished(f"{MARKER} " * 60)]
    admin.post(upload(admin, f"text\n{MARKER} moved\nsomebody else\n", name=f"{MARKER}.csv"))
    feed_batches()
    work()
    batch = Batch.objects.get()
    seal()
    assertContains(admin.get("/audit/search/", {"q": MARKER}), "Erase what was found")
    token = hasher()(MARKER)[6:]  # FTS5 omits the start that a token shares with the one before it
    assert places_with(token) >= {SearchEntry._meta.db_table} and places_with(MARKER) >= {Batch._meta.db_table}

    preview = admin.get(PAGE(MARKER))
    assertContains(preview, "3 to erase")
    assert erased() == set()
    assertContains(admin.get(confirm(admin, MARKER, preview).url), "Erased 3 threads")

    assert places_with(MARKER) == places_with(token) == set()
    assert connection.vendor != "sqlite" or not (in_database_files(token) or in_database_files(MARKER))
    assert erased() == {*(thread.id for thread in theirs), batch.rows.order_by("line")[0].thread_id}
    assert len(found("somebody else")) == 2 and kept.state["text"] == "somebody else"
    statement = verified_statement(Event.objects.get(kind="threads.erased").data["envelope"], keyring().trusted)
    assert (statement["actor_name"], statement["threads"]) == ("ada", sorted(map(str, erased())))
    seal()
    assert verify_now(ADA).fault == ""


def test_held_live_and_unticked_threads_are_kept(person, client_of):
    admin = client_of(person("ada", "admin"))
    plain, unticked, held = (run(notes, text="Anna Meier") for _ in range(3))
    waiting("Anna Meier")
    place_hold(held.id, ADMIN, reason="a claim")
    preview = admin.get(PAGE("meier"))
    for words in ("2 to erase", "2 cannot be erased", "legal hold", "has not ended"):
        assertContains(preview, words)

    assertContains(confirm(admin, "meier", preview, reason="Mrs Meier asked"), "must not repeat", status_code=409)
    assertContains(confirm(admin, "meier", preview, thread=[]), "no thread to erase", status_code=409)
    assert confirm(admin, "meier", preview, thread=[str(plain.id), str(held.id)]).status_code == 302
    assertContains(admin.get(confirm(admin, "meier", preview, thread=[str(plain.id)]).url), "have been erased")
    assert confirm(admin, "meier", preview, thread=["x"]).status_code == 409
    assert erased() == {plain.id}
    assert unticked.id in found("meier")


def test_a_child_goes_with_its_parent_and_its_hold_keeps_both(person, client_of):
    free, held = (run(trips().flow, city="Tromsø") for _ in range(2))
    for parent in (free, held):
        parent.decide()
    place_hold(Thread.objects.get(parent_id=held.id).id, ADMIN, reason="a claim")
    admin = client_of(person("ada", "admin"))
    preview = admin.get(PAGE("tromso"))
    for words in ("2 to erase", "With 1 that it called", "2 cannot be erased"):
        assertContains(preview, words)
    confirm(admin, "tromso", preview)
    assert erased() == {free.id, Thread.objects.get(parent_id=free.id).id}


def test_a_confirmation_covers_only_what_its_preview_listed(monkeypatch):
    first = run(notes, text="anna")
    seen = plan_erasure("anna").digest
    run(notes, text="anna")
    with pytest.raises(Refused, match="has changed"):
        erase_found("anna", ADMIN, reason="asked", seen=seen)

    lock = customers.lock_threads
    monkeypatch.setattr(customers, "lock_threads", lambda all: place_hold(first.id, ADMIN, reason="sued") or lock(all))
    with pytest.raises(Refused, match="has changed"):
        erase_found("anna", ADMIN, reason="asked", seen=plan_erasure("anna").digest)
    with pytest.raises(Refused, match="identifies the customer"):
        plan_erasure(" * ")
    assert erased() == set()


def test_the_command_previews_and_works_through_more_threads_than_the_limit(monkeypatch):
    monkeypatch.setattr("vidima.cli.base.join_site", lambda: None)
    monkeypatch.setattr(customers, "MAX_THREADS", 2)
    held, *others = (run(notes, text="anna") for _ in range(4))
    place_hold(held.id, ADMIN, reason="a claim")

    def erase(*options, **more):
        return CliRunner().invoke(erase_command, ["--search", "anna", "--reason", "asked", *options], **more)

    assert str(others[0].id) in erase("--dry-run").stdout
    assert (erase(input="n\n").exit_code, erased()) == (1, set())
    assert "2 more match" in erase(input="y\n").output
    last = erase("--yes")
    assert (last.exit_code, erased()) == (1, {thread.id for thread in others})
    assert "legal hold" in last.output
