"""LibreOffice opens every kind of export, and finds no formula in it."""

import csv
import io
import subprocess

import pytest
from openpyxl import load_workbook

from audit.registers import REGISTERS
from review.accounts import actions as accounts
from tests.audit.views.test_registers import decided
from tests.harness import run
from tests.review.reconcile.conftest import shop  # noqa: F401
from tests.workflow.batches import test_uploads as batches
from tests.workflow.batches.conftest import letters  # noqa: F401
from tests.workflow.batches.test_results import finished
from tests.workflow.web.refunds import Refunds
from vidima import END, START, Fatal, Flow, Input, State, tool
from workflow.machine.enums import Actor, Answer

pytestmark = pytest.mark.libreoffice

STARTS = ["=", "+", "-", "@", " =", "\t=", "\n=", "\r=", "\0=", "\ufeff=", "\uff1d", '"=', "a,=", "a;=", "a\t=", "a\n="]
TEXTS = [*(f"{start}SUM(6*7);" for start in STARTS), 'a";=SUM(6*7);"', "Zoë € 007"]
# The codes of the separators. The import dialog starts with comma, semicolon and tab all ticked.
SEPARATORS = ["44", "44/59/9", "59"]


class Note(State):
    text: Input[str]


def failing():
    flow = Flow("notes", Note, facts=[Note.text])

    @tool(version="=SUM(6*7);")
    def look() -> str:
        return ""

    @flow.recorded()
    def fail(note, ctx):
        ctx.call(look)
        raise Fatal(note.text)

    flow.chain(START, fail, END)
    return flow


def opened(folder, files, *options):
    """By name, each file's cells as LibreOffice has read them."""
    for name, content in files.items():
        (folder / name).write_bytes(content)
    command = ["soffice", f"-env:UserInstallation={folder.as_uri()}/profile", "--headless", *options]
    command += ["--convert-to", "xlsx", "--outdir", "saved", *files]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=300)
    books = {name: load_workbook((folder / "saved" / name).with_suffix(".xlsx")) for name in files}
    return {name: list(book.active.rows) for name, book in books.items()}


def formulas(sheets):
    cells = ((name, cell) for name, rows in sheets.items() for row in rows for cell in row)
    return [(name, cell.value) for name, cell in cells if cell.data_type == "f"]


@pytest.mark.usefixtures("letters")
def test_text_stays_text_in_every_export(shop, auditor, person, client_of, tmp_path):  # noqa: F811
    refunds, notes, operator = Refunds(), failing(), client_of(person("=SUM(6*7);", "operator"))
    for number, text in enumerate(TEXTS):
        by = Actor(f"user:{1000 + number}", text.replace("\0", ""))
        decided(refunds, "approved", by, comment=text)
        shop.lose().thread.settle(Answer.GIVE_UP, text)
        accounts.add_account(f"-{number}+1", None, ["admin"], by=by)
        thread = run(notes, text=text)
    assert operator.get(f"/threads/{thread.id}/").status_code == 200
    csv.writer(sent := io.StringIO()).writerows([["text", "=SUM(6*7)"], *([text, text] for text in TEXTS)])
    batch = finished(operator, sent.getvalue().replace("\0", ""))

    pages = {each.name: f"/audit/registers/{each.name}/" for each in REGISTERS} | {"access": "/audit/readings/"}
    tables, workbooks = (
        {f"{name}.{kind}": auditor.get(f"{url}export/?format={kind}").getvalue() for name, url in pages.items()}
        | {f"batch.{kind}": batches.download(operator, batch, kind)}
        for kind in ("csv", "xlsx")
    )
    for rows in ("threads", "threads-with-content", "calls"):
        tables[f"{rows}.csv"] = auditor.get(f"/audit/export/?rows={rows}&format=csv").getvalue()
    lines = {name: list(csv.reader(io.StringIO(content.decode()))) for name, content in tables.items()}

    for separators in SEPARATORS:
        sheets = opened(tmp_path, tables | {"control.csv": b"=SUM(6*7)\n"}, f"--infilter=CSV:{separators},34,76")
        assert formulas(sheets) == [("control.csv", "=SUM(6*7)")]
        for name in tables if "44" in separators else ():
            assert (len(sheets[name]), len(sheets[name][0])) == (len(lines[name]), len(lines[name][0])), name
            assert len(lines[name]) > 1, name

    sheets = opened(tmp_path, workbooks)
    assert formulas(sheets) == []
    for name in ("batch.xlsx", "decisions.xlsx", "overrules.xlsx", "reconciliations.xlsx"):
        assert {TEXTS[0], TEXTS[-1]} <= {cell.value for row in sheets[name] for cell in row}, name
