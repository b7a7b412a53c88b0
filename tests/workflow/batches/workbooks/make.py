"""Has LibreOffice calculate and save the files in this folder: python tests/workflow/batches/workbooks/make.py"""

import subprocess
import tempfile
from datetime import date
from pathlib import Path

from openpyxl import Workbook

HERE = Path(__file__).parent
CSV_AS_SHOWN = "csv:Text - txt - csv (StarCalc):44,34,76,1,,0,false,true"
FORMATS = [
    (45671234, "00000\\-0000"),
    (7, "000"),
    (123, '"INV-"00000'),
    (2125550123, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"),
    (5550123, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####"),
    (78051120, "000\\-00\\-0000"),
    (612345678, '0#" "##" "##" "##" "##'),
    (1234.5, "#,##0.00"),
    (-1234.5, "#,##0.00"),
    (-1234.5, "#,##0.00_);\\(#,##0.00\\)"),
    (2.675, "0.00"),
    (0.5, "#.##"),
    (-2.5, "0"),
    (0.15, "0%"),
    (0.12345, "0.0%"),
    (5000, "[$¥-411]#,##0"),
    (-12.5, "#,##0.00\\ [$€-407]"),
    (-3, '"$"#,##0.00;[Red]\\-"$"#,##0.00'),
    (1234567, "#,##0,"),
    (1234567, '0.0,,"M"'),
    (0, '#,##0;\\-#,##0;"-"'),
    (1, '"Yes";;"No"'),
    (12, 'General" kg"'),
    ("A7", '"ID-"@'),
    (date(2026, 4, 3), "mmm\\-yy"),
    (date(2026, 4, 3), "d\\-mmm"),
]


def formats():
    book = Workbook()
    book.active.append(["text", "format"])
    for line, (value, code) in enumerate(FORMATS, 2):
        book.active.append([value, code])
        book.active.cell(line, 1).number_format = code
    return book


def refunds():
    book = Workbook()
    sheet = book.active
    sheet.append(["Refunds in April"])
    sheet.merge_cells("A1:F1")
    sheet.append(["text", "order_id", "day", "tone", "price", "refund_usd"])
    for line, (text, price) in enumerate([("Late", 19.99), ("Broken", 1500), ("Paid before", 80), ("Lost", 40)], 3):
        sheet.append([text, line, date(2026, 4, 10 + line), "plain", price, f"=E{line}*0.85"])
        for column, code in zip("BCF", ["00000", "dd/mm/yyyy", '"$"#,##0.00'], strict=True):
            sheet[f"{column}{line}"].number_format = code
    sheet["D3"] = "warm"
    sheet.merge_cells("D3:D4")
    sheet.append(["Total", None, None, None, "=SUM(E3:E6)", "=SUM(F3:F6)"])
    sheet["F7"].number_format = '"$"#,##0.00'
    sheet.auto_filter.ref = "A2:F6"
    sheet.auto_filter.add_filter_column(0, ["Late", "Broken", "Lost"])
    sheet.row_dimensions[5].hidden = True
    old = book.create_sheet("March")
    old.append(["text"])
    old.append(["Old"])
    old.sheet_state = "hidden"
    return book


with tempfile.TemporaryDirectory() as folder:
    for make in (formats, refunds):
        make().save(source := Path(folder, f"{make.__name__}.xlsx"))
        for target in ("xlsx:Calc MS Excel 2007 XML", CSV_AS_SHOWN):
            command = ["soffice", f"-env:UserInstallation={Path(folder).as_uri()}/profile", "--headless"]
            subprocess.run([*command, "--convert-to", target, "--outdir", HERE, source], check=True)
