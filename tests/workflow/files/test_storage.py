"""A file through the engine, the record and erasure."""

import io
import json
import pickle
from typing import Any
from zipfile import ZipFile

import pytest
from django.db import connection
from pydantic import BaseModel, HttpUrl

import vidima
from audit.bundles import export_bundle
from audit.evals.cases import case_from
from audit.evals.trials import SpendingCap, try_case
from audit.integrity.database import verify_database, verify_thread
from audit.replay import replay, transcript_of
from audit.retention import erase_thread
from audit.verifier.bundle import verify_bundle
from tests.audit.histories import ADMIN
from tests.harness import ADA, Handle, run, start, work
from tests.tampering import tampering
from tests.workflow.files.invoices import LARGE, READ, Invoice, Invoices, Payment, digest, forget_files
from vidima import END, START, Attachment, Flow, Input, Price, Replace, StandIn, State, tool
from vidima.testing import run_flow
from workflow.actions import start_row
from workflow.definition.attachments import attach, files_as_base64, holding_base64
from workflow.definition.codec import Codec
from workflow.definition.converters import Unstorable
from workflow.definition.stored_json import plain
from workflow.errors import InvalidInput, Refused, Unverified
from workflow.models import Blob, StoredFile, Thread
from workflow.repairs import fork_thread
from workflow.signing.keys import keyring
from workflow.store import blobs


def large():
    return Attachment.from_stream(io.BytesIO(LARGE), name="scan.tiff")


def file_in_bundle(path, sha256):
    """By the steps in docs/bundle-format.md."""
    with ZipFile(path) as bundle:
        bodies = (bundle.read(name) for name in bundle.namelist() if name.startswith("content/"))
        [listing] = [body for body in bodies if body.startswith(b'\xffparts["' + sha256.encode())]
        return b"".join(bundle.read(f"content/{part['piece']}") for part in json.loads(listing[6:])[1:])


def test_a_large_file_is_stored_once_approved_exported_replayed_and_erased(invoices, tmp_path):
    thread = start(invoices.flow, scan=large())
    forget_files()
    work()
    assert len(LARGE) < blobs.content_of(thread.id).size < len(LARGE) + 10_000
    subject = thread.requests()[0].data["manifest"]["subject"]["ref"]
    assert digest(LARGE).encode() in blobs.read(thread.id, subject)
    forget_files()
    thread.decide()
    assert invoices.filed == [digest(LARGE)]
    forget_files()
    assert vidima.result(str(thread.id)).scan.data == LARGE
    assert replay(transcript_of(thread.id), invoices.flow).difference is None
    case = case_from(transcript_of(thread.id), invoices.flow.graph, name="a", usual_budget=None, correction=False)
    assert len(case.model_dump_json()) < 10_000
    assert try_case(invoices.flow, case, SpendingCap(0), live=False, prompts={}).transcript.path() == thread.path

    export_bundle(thread.id, tmp_path / "bundle.zip", ADMIN)
    verify_bundle(tmp_path / "bundle.zip", keyring().trusted)
    assert file_in_bundle(tmp_path / "bundle.zip", digest(LARGE)) == LARGE
    verify_database()

    unread = vidima.result(str(thread.id))
    erase_thread(thread.id, ADMIN, reason="asked")
    assert blobs.content_of(thread.id).size < 100
    assert not StoredFile.objects.exists()
    verify_database()
    forget_files()
    with pytest.raises(Unverified, match="is missing"):
        unread.scan.open()


@pytest.mark.parametrize("how", ["piece changed", "piece deleted", "row points at another file"])
def test_an_effect_does_not_run_on_a_file_that_was_changed_after_approval(invoices, how):
    thread = run(invoices.flow, scan=Attachment.of(b"the real one", "text/plain"))
    thread.answer("approved")
    piece, rows = Blob.objects.filter(body=b"the real one"), StoredFile.objects.order_by("sha256")
    with tampering(connection):
        if how == "piece changed":
            piece.update(body=b"the fake one")
        elif how == "piece deleted":
            piece.delete()
        else:
            rows.update(digest=rows.get(sha256=digest(b"not for reviewers")).digest)
    forget_files()
    work()
    assert (invoices.filed, thread.status) == ([], "failed")
    with pytest.raises(Unverified):
        verify_thread(thread.id)


@pytest.mark.sqlite
def test_a_child_and_a_fork_have_their_own_copy(invoices):
    flow = Flow("post", Invoice)
    called = flow.call("pay", invoices.flow, inputs=lambda invoice: {"scan": invoice.scan})
    flow.chain(START, called, END)
    parent = start(flow, scan=Attachment.of(b"a bill", "text/plain"))
    forget_files()
    work()
    child = Thread.objects.get(parent_id=parent.id)
    source = run(invoices.flow, scan=Attachment.of(b"another", "text/plain"))
    forget_files()
    fork = Handle(fork_thread(source.id, 2, {}, by=ADA, authenticated="password", reason="again").id)
    holders = {sha256: set() for sha256 in map(digest, (b"a bill", b"another"))}
    for row in StoredFile.objects.filter(sha256__in=holders):
        holders[row.sha256].add(row.chain)
    assert list(holders.values()) == [{parent.id, child.id}, {source.id, fork.id}]
    verify_database()


@pytest.mark.sqlite
def test_knowing_a_digest_gives_nobody_the_file(invoices):
    secret = run(invoices.flow, scan=Attachment.of(b"secret", "text/plain"))
    reference = secret.state["scan"]
    forged = {"$vidima": "file", "value": reference}
    for given in (reference, forged):
        with pytest.raises(InvalidInput, match="base64"):
            start(invoices.flow, scan=given)

    class Note(State):
        anything: Input[Any]
        reply: Replace[str]

    flow = Flow("notes", Note)

    @flow.recorded(writes=[Note.reply])
    def ask(note, ctx):
        parrot = StandIn("parrot", lambda *_: json.dumps(forged), price=Price(input="1", output="1"))
        return Note.reply.set(ctx.ask(READ, {}, model=parrot))

    flow.chain(START, ask, END)
    other = run(flow, anything=forged)
    assert other.status == "completed"
    assert not StoredFile.objects.filter(chain=other.id).exists()


@pytest.mark.sqlite
def test_a_key_tells_files_apart(invoices):
    def begin(data):
        return vidima.start(invoices.flow, {"scan": Attachment.of(data, "text/plain")}, key="one")

    assert begin(b"same") == begin(b"same")
    with pytest.raises(Refused, match="other inputs"):
        begin(b"other")


def test_the_kit_passes_large_files_to_and_from_tools():
    class Job(State):
        scan: Input[Attachment]
        reversed: Replace[Attachment]

    @tool(version="1")
    def reverse(file: Attachment) -> Attachment:
        return Attachment.of(file.data[::-1], file.media_type)

    flow = Flow("reverse", Job)

    @flow.recorded(writes=[Job.reversed])
    def turn(job, ctx):
        return Job.reversed.set(ctx.call(reverse, job.scan))

    flow.chain(START, turn, END)
    state = run_flow(flow, {"scan": large()}, script={reverse: reverse.function}).state
    assert state.reversed.data == LARGE[::-1]
    assert run_flow(Invoices().flow, {"scan": large()}, script={READ: "12.50"}).state.payment.document == large()


class Anywhere(BaseModel):
    either: str | Attachment
    untyped: Any
    links: dict[HttpUrl, HttpUrl | int]


def test_files_and_links_come_back_from_any_place_and_as_release_0_1_stored_them():
    file = Attachment.of(b"\xff", "application/x-thing", name="é.bin", max_tokens=5)
    value = Anywhere(either=file, untyped=[file], links={"https://a.example/": "https://b.example/"})
    codec = Codec(Anywhere)
    [stored] = json.loads(json.dumps(codec.encode([value])))
    assert codec.decode([stored]) == [value]
    assert plain(stored)["links"] == {"https://a.example/": "https://b.example/"}
    assert Payment.model_validate_json(Payment(total="1", document=file).model_dump_json()).document == file
    assert pickle.loads(pickle.dumps(file)).data == b"\xff"
    earlier = {"media_type": "image/png", "base64": "/w=="}
    assert Codec(Attachment).decode([earlier]) == [Attachment.of(b"\xff", "image/png")]
    assert Codec(HttpUrl).decode(["https://a.example/"]) == [HttpUrl("https://a.example/")]


@pytest.mark.parametrize(
    ("name", "data", "media_type"),
    [
        ("a.PDF", b"", "application/pdf"),
        ("scan", b"%PDF-1.7", "application/pdf"),
        ("really a jpeg.png", b"\xff\xd8\xff\xe0", "image/jpeg"),
        ("notes.txt", b"GIF89a is a format", "text/plain"),
        ("a.pdf.gz", b"\x1f\x8b", "application/octet-stream"),
        ("data:text/html,x", b"x", "application/octet-stream"),
    ],
)
def test_a_type_is_taken_from_the_name_and_the_first_bytes(name, data, media_type):
    assert Attachment.from_stream(io.BytesIO(data), name=name).media_type == media_type


def test_bad_files_are_refused(configure, tmp_path):
    configure(max_file_bytes=2048)
    (path := tmp_path / "a").write_bytes(bytes(2049))
    for make in (lambda: Attachment.from_file(path), lambda: Attachment.from_stream(io.BytesIO(bytes(2049)))):
        with pytest.raises(ValueError, match="at most 2 KiB"):
            make()
    file = Attachment.of(bytes(2048), "text/csv; charset=utf-8")
    for given in ({"media_type": "pdf", "base64": ""}, {"media_type": "a/b", "base64": "é"}, "a.pdf"):
        with pytest.raises(Unstorable):
            Codec(Attachment).parse(given)
    values = {"vendor": "x"}
    for place in ("scan", "pages.0", "pages.1", "lines.0.receipt"):
        attach(values, place, file)
    assert values == {"vendor": "x", "scan": file, "pages": [file, file], "lines": [{"receipt": file}]}
    for place in ("vendor", "vendor.a", "pages.3", "pages.a", "", "scan"):
        with pytest.raises(ValueError, match="list"):
            attach(values, place, Attachment.of(b"", "a/b"))


@pytest.mark.sqlite
def test_a_batch_row_that_is_left_to_the_sweeper_keeps_its_file(invoices):
    stored = {"scan": Codec(Attachment).encode([Attachment.of(b"a bill", "text/plain")])[0]}
    held = json.dumps([stored, files_as_base64(stored)])
    forget_files()
    thread = Handle(start_row(invoices.flow, holding_base64(*json.loads(held)), [], by=ADA).id)
    work()
    thread.decide()
    assert invoices.filed == [digest(b"a bill")]
