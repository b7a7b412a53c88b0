"""Files far past the default limits, read by a process that has little memory to spare."""

import io
import subprocess
import sys
import zipfile

import openpyxl
import pytest

from tests.installation import CHECKOUT

MIB = 2**20
READ_EACH = """
import resource, sys
import django, psutil
django.setup()
import workflow.batches.readers.xlsx
from vidima import Flow, Input, Refused, State
from workflow.batches.rows import check_file
from workflow.batches.readers.table import Conventions
from workflow.batches.rows import read_within_limit

class Letter(State):
    text: Input[str]

cap = psutil.Process().memory_info().vms + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        with open(path, "rb") as file:
            check_file(Flow("letters", Letter), read_within_limit(file), Conventions())
    except Refused as refusal:
        print(refusal)
"""


def stuffed(path, before, stuffing):
    """A sound workbook, with `stuffing` put into the part that has the tag `before`."""
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["text"])
    book.save(saved)
    with zipfile.ZipFile(saved) as sound, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in sound.namelist():
            archive.writestr(name, sound.read(name).replace(before, stuffing + before))
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_files_past_the_limits_are_refused_under_a_memory_cap(tmp_path):
    large, tall, wide, packed = paths = [tmp_path / name for name in ("large", "tall", "wide", "packed")]
    with large.open("wb") as file:
        file.truncate(4096 * MIB)
    tall.write_bytes(b"text\n" + b"a\n" * (20 * MIB))
    wide.write_bytes(b"text\n" + b"," * (40 * MIB))
    stuffed(packed, b"</sheetData>", b" " * (101 * MIB))
    paths.append(stuffed(tmp_path / "cells", b"</sheetData>", b"<row>" + b"<c/>" * (10 * MIB) + b"</row>"))
    paths.append(stuffed(tmp_path / "styles", b"</cellXfs>", b"<xf/>" * (4 * MIB)))

    result = subprocess.run([sys.executable, "-c", READ_EACH, *paths], capture_output=True, text=True, cwd=CHECKOUT)

    assert result.returncode == 0, result.stderr
    causes = ["larger than 52,428,800 bytes", "more than 100,000 rows", "starts a row of over", "unpacks to over"]
    causes += ["one row or list, in xl/worksheets/sheet1.xml", "one row or list, in xl/styles.xml"]
    for cause, refusal in zip(causes, result.stdout.splitlines(), strict=True):
        assert cause in refusal
