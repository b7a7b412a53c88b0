"""Compares the time to read a sheet with the time to read the same sheet above a million empty rows.

python -m benchmarks.workbook
"""

import io
import os
import tempfile
import time
import zipfile

import django
from openpyxl import Workbook

from vidima import Flow, Input, State
from workflow.batches.readers.table import Conventions

LAST_LINE = 1_048_576
EMPTY_ROWS = {
    "only the last is saved": (LAST_LINE, '<row r="{0}"><c r="A{0}" s="0"/></row>'),
    "each has a height": (0, '<row r="{0}" ht="12.8" customHeight="1"/>'),
    "each has formatted cells": (0, '<row r="{0}"><c r="A{0}" s="0"/><c r="B{0}" s="0"/></row>'),
}


class Claim(State):
    text: Input[str]
    amount: Input[int]


def filled_sheet(rows):
    book = Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["text", "amount"])
    for number in range(rows):
        sheet.append([f"Claim {number}", number])
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_empty_rows(content, first, row):
    empty = "".join(map(row.format, range(first, LAST_LINE + 1))).encode()
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</sheetData>", empty + b"</sheetData>"))
    return file.getvalue()


def cpu_seconds(content, rows):
    from workflow.batches.rows import check_file  # it needs Django

    began = time.process_time()
    assert len(check_file(Flow("claims", Claim), content, Conventions()).rows) == rows
    return time.process_time() - began


def main():
    for rows in (1_000, 20_000):
        content = filled_sheet(rows)
        alone = min(cpu_seconds(content, rows) for _ in range(2))
        print(f"{rows:,} filled rows: {alone:.2f} s of CPU. With empty rows to line {LAST_LINE:,}, where")
        for name, (first, row) in EMPTY_ROWS.items():
            took = cpu_seconds(with_empty_rows(content, first or rows + 2, row), rows)
            print(f"  {name}: {took:.2f} s, {took / alone:.1f} times as long")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(DJANGO_SETTINGS_MODULE="vidima.settings", VIDIMA_HOME=home)
        django.setup()
        main()
