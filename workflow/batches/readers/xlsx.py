"""An Excel workbook: the one visible sheet that has the inputs' columns, with values as Excel shows them.

The XML is read here, since openpyxl's streaming reader omits hidden rows' flags and merges, gives a formula or its
result but not both, and refuses Strict OOXML. Tags are matched by local name, which Strict and Transitional share.
"""

import io
import math
import posixpath
import re
import zipfile
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from urllib.parse import unquote
from xml.etree.ElementTree import Element, ParseError

from defusedxml.ElementTree import fromstring, iterparse
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel, from_ISO8601
from openpyxl.utils.escape import unescape

from workflow.batches.readers.number_formats import BUILT_IN, DIGITS_KEPT, NumberFormat
from workflow.batches.readers.table import (
    HIDDEN,
    LINES_SEARCHED,
    TOTAL,
    AmbiguousFormat,
    Broken,
    ExpectedColumns,
    Header,
    Record,
    Shown,
    Table,
    TextOnly,
    Typed,
    make_table,
)
from workflow.batches.readers.totals import leave_out_totals
from workflow.config import config
from workflow.errors import Refused

COLUMNS_READ = 256
MAX_TAGS_HELD = 250_000
# Limits on unpacked bytes, as multiples of the limit on a file's bytes.
PARSED_TIMES, UNPACKED_TIMES = 2, 10

_CHUNK = 2**16
_DAMAGE = (zipfile.BadZipFile, zlib.error, ParseError, EOFError, RuntimeError, OSError)
_BAD_CONTENT = (ValueError, LookupError, ArithmeticError, TypeError)
_TRUE = ("1", "true")
_GENERAL = NumberFormat("General")
_LAST_DAY = 2_957_003  # the year 9999, counted from 1904
_ROW_START = re.compile(rb"<(?:\w+:)?row[ >]")
_NOT_ROW_OR_CELL = re.compile(rb"<(?!c |row |/row>|/?(?:\w+:)?(?:row|c)[ />])")
_RELEASED = re.compile(rb"[/:](?:row|si)>|<row [^>]*/>")  # each row and shared text is released once it is read
_SUM = re.compile(
    r"\+?(?:ROUND\()?(?:SUM\(|SUBTOTAL\((?:9|109),)\s*"
    r"(?:\$?(?P<column>[A-Z]+)\$?\d+:\$?(?P=column)\$?\d+|\w*\[(?P<heading>[^]]+)])\)(?:,\s*\d\))?",
    re.IGNORECASE,
)


def read_xlsx(content: bytes, expected: ExpectedColumns, *, sheet: str | None) -> Table:
    try:
        return _read(Workbook(Archive(content)), expected, sheet)
    except Refused:
        raise
    except (*_DAMAGE, *_BAD_CONTENT) as error:
        finding = f"The file is not a readable xlsx workbook ({type(error).__name__})."
        raise Refused(f"{finding} Save it again as xlsx, or as CSV UTF-8.") from error


def _read(workbook: "Workbook", expected: ExpectedColumns, named: str | None) -> Table:
    sheet, header = _find_header(workbook, expected, named)
    for column in sorted(sheet.hidden_columns):
        if column < len(header.names) and header.names[column]:
            where = f"Column {get_column_letter(column + 1)} ({header.headings[column].strip()})"
            raise Refused(f"{where} is hidden, and would be read as an input. Unhide it or delete it.")

    rows = sheet.rows_below(header.line)
    _apply_merges(sheet.merges, rows, header)
    table = make_table(header, (Record(row.line, row.texts(len(header.headings))) for row in rows))
    table.leave_out({row.line for row in rows if row.sums(header)}, TOTAL)
    table.leave_out({row.line for row in rows if row.is_hidden}, HIDDEN)
    leave_out_totals(table)
    table.hidden_sheets = tuple(workbook.hidden_sheets)
    if len(workbook.sheets) > 1:
        table.sheet = sheet.title
        table.sheets = tuple(workbook.sheets)
    return table


def _find_header(workbook: "Workbook", expected: ExpectedColumns, named: str | None) -> tuple["Sheet", Header]:
    titles = tuple(workbook.sheets)
    unread = f" Hidden sheets are not read: {', '.join(workbook.hidden_sheets)}." if workbook.hidden_sheets else ""
    if named and named not in titles:
        raise AmbiguousFormat(f"The sheets are {', '.join(titles)}, and none is {named!r}.{unread}", "sheet", titles)
    found = []
    refusals = []
    for title in [named] if named else titles:
        sheet = Sheet(workbook, title)
        try:
            found.append((sheet, expected.choose([sheet.as_header(row, expected) for row in sheet.top])))
        except Refused as refusal:
            refusals.append(refusal)
    if len(found) > 1:
        several = ", ".join(sheet.title for sheet, _ in found)
        raise AmbiguousFormat(f"Several sheets have these columns: {several}.", "sheet", titles)
    if found:
        return found[0]
    if ambiguous := next((each for each in refusals if isinstance(each, AmbiguousFormat)), None):
        raise AmbiguousFormat(ambiguous.finding + unread, ambiguous.convention, ambiguous.choices)
    raise Refused(f"{refusals[0]}{unread}")


def _apply_merges(merges: list[str], rows: list["SheetRow"], header: Header) -> None:
    """A cell that is merged downwards belongs to each of its rows, though the file keeps it in the first."""
    lines = [row.line for row in rows]
    headed = [column for column, heading in enumerate(header.headings) if heading.strip()]
    room = len(rows) * len(headed)
    for merge in merges:
        left, top, right, bottom = (int(bound or 0) for bound in range_boundaries(merge))
        covered = rows[bisect_left(lines, top) : bisect_right(lines, bottom)]
        columns = headed[bisect_left(headed, left - 1) : bisect_left(headed, right)]
        if not covered or not columns or covered[0].line != top:
            continue
        if (room := room - len(covered) * len(columns)) < 0:
            raise ValueError("merges overlap")
        cell = covered[0].cells.get(left - 1, "")
        if cell and len(columns) > 1:
            cell = Broken(f"the cell is merged across several columns ({merge}). Unmerge it, or delete the row.")
        elif cell and len(covered) > 1 and _may_be_number(cell):
            doubt = f"{cell[:70]!r} is merged over several rows ({merge}), and could be for each or for all together."
            cell = TextOnly.of(cell, f"{doubt} Unmerge it, and give each row its own number.")
        for row in covered:
            row.cells |= dict.fromkeys(columns, cell)


def _may_be_number(cell: str) -> bool:
    return isinstance(cell.value, Decimal) if isinstance(cell, Typed) else not isinstance(cell, Broken)


@dataclass(slots=True)
class SheetRow:
    line: int
    is_hidden: bool
    cells: dict[int, str] = field(default_factory=dict)  # the filled ones, by column from 0
    summed: tuple[tuple[int, re.Match[str]], ...] = ()  # the columns whose formula is a sum, and of what

    def texts(self, width: int) -> list[str]:
        return [self.cells.get(column, "") for column in range(width)]

    def sums(self, header: Header) -> bool:
        """Whether a formula adds up the column that it stands in."""
        return any(
            (of["column"] or "").upper() == get_column_letter(column + 1) or of["heading"] == header.headings[column]
            for column, of in self.summed
            if column < len(header.headings)
        )


class Sheet:
    """A worksheet, read as a stream. Hidden columns are known after its first row, and merges after its last."""

    def __init__(self, workbook: "Workbook", title: str) -> None:
        self.title = title
        self.hidden_columns: set[int] = set()
        self.merges: list[str] = []
        self._workbook = workbook
        xml = workbook.archive.read(workbook.sheets[title])
        # The sheet's recalculation flag comes after its rows, so search for it before streaming.
        self._is_stale = workbook.is_stale or bool(re.search(rb"""CalcPr fullCalcOnLoad=["'][1t]""", xml))
        self._rows = self._filled_rows(xml)
        self.top = list(islice(self._rows, LINES_SEARCHED))

    def as_header(self, row: SheetRow, expected: ExpectedColumns) -> Header:
        """A hidden column is ignored if a visible one has the same name."""
        width = max(column for column, cell in row.cells.items() if cell.strip()) + 1
        header = expected.header(row.line, row.texts(width))
        visible = {name for column, name in enumerate(header.names) if column not in self.hidden_columns}
        names = [
            None if column in self.hidden_columns and name in visible else name
            for column, name in enumerate(header.names)
        ]
        return header._replace(names=names)

    def rows_below(self, line: int) -> list[SheetRow]:
        most = config().max_batch_rows
        rows = [row for row in self.top if row.line > line] + list(islice(self._rows, most + 1))
        if len(rows) > most:
            raise Refused(f"The file has more than {most:,} rows (VIDIMA_MAX_BATCH_ROWS). Split it.")
        return rows

    def _filled_rows(self, xml: bytes) -> Iterator[SheetRow]:
        line = 0
        room = config().max_batch_bytes
        for name, element in _elements(xml, released="row"):
            if name == "row":
                line = int(float(element.get("r", line + 1)))
                row = self._row(line, element)
                # A workbook stores a repeated text once, so its size does not bound that of its rows.
                if (room := room - sum(map(len, row.cells.values()))) < 0:
                    limit = config().max_batch_bytes
                    raise Refused(f"The sheet holds over {limit:,} characters (VIDIMA_MAX_BATCH_BYTES).")
                if any(map(str.strip, row.cells.values())):
                    yield row
            elif name == "col" and _is_hidden(element, "width"):
                last = min(int(element.attrib["max"]), COLUMNS_READ)
                self.hidden_columns.update(range(max(int(element.attrib["min"]), 1) - 1, last))
            elif name == "mergeCell":
                self.merges.append(element.attrib["ref"])

    def _row(self, line: int, element: Element) -> SheetRow:
        row = SheetRow(line, _is_hidden(element, "ht"))
        column = -1
        for cell in element:
            letters = cell.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) - 1 if letters else column + 1
            if column >= COLUMNS_READ or not len(cell):
                continue
            parts = {_name(part): part for part in cell}
            if text := self._text(cell, parts):
                row.cells[column] = text
            if "f" in parts and (summed := _SUM.fullmatch(parts["f"].text or "")):
                row.summed += ((column, summed),)
        return row

    def _text(self, cell: Element, parts: dict[str, Element]) -> str:
        kind = cell.get("t", "n")
        saved = (parts["v"].text or "") if "v" in parts else ""
        if "f" in parts and (self._is_stale or not (saved or kind in ("str", "inlineStr"))):
            return Broken("its formula has no saved result. Open the workbook, recalculate it and save it again.")
        style = self._workbook.formats.get(int(cell.get("s") or 0), _GENERAL)
        if "is" in parts:
            return style.text(_rich_text(parts["is"]))
        return self._workbook.shown(kind, saved, style) if saved else ""


class Workbook:
    """The list of sheets, and what they share: texts, number formats and the day from which dates are counted."""

    def __init__(self, archive: "Archive") -> None:
        self.archive = archive
        (path,) = (target for kind, target in archive.relations("").values() if kind == "officeDocument")
        root = fromstring(archive.read(path))
        relations = archive.relations(path)
        self.sheets: dict[str, str] = {}  # the visible ones, each with its path
        self.hidden_sheets: list[str] = []
        for sheet in root.iterfind("{*}sheets/{*}sheet"):
            (relation,) = (value for key, value in sheet.items() if key.endswith("}id"))
            kind, target = relations.get(relation, ("", ""))
            if sheet.get("state", "visible") != "visible":
                self.hidden_sheets.append(sheet.attrib["name"])
            elif kind == "worksheet":
                self.sheets[sheet.attrib["name"]] = target

        settings = {key: value for each in root if _name(each).endswith("Pr") for key, value in each.items()}
        self._epoch = MAC_EPOCH if settings.get("date1904") in _TRUE else WINDOWS_EPOCH
        # A program that cannot calculate saves 0 or an old result, and marks the workbook to be calculated on opening.
        self.is_stale = settings.get("fullCalcOnLoad") in _TRUE or settings.get("calcCompleted", "1") not in _TRUE

        paths = dict(relations.values())
        texts = _elements(archive.read(paths["sharedStrings"]), released="si") if "sharedStrings" in paths else ()
        self._texts = [_rich_text(element) for name, element in texts if name == "si"]
        self.formats = _number_formats(fromstring(archive.read(paths["styles"]))) if "styles" in paths else {}

    def shown(self, kind: str, saved: str, style: NumberFormat) -> str:
        match kind:
            case "s":
                return style.text(self._texts[int(saved)])
            case "str" | "inlineStr":
                return style.text(_unescaped(saved))
            case "b":
                return Typed.of(saved in _TRUE, str(saved in _TRUE).upper())
            case "e":
                return Broken(f"the cell shows the error {saved!r}.")
            case "d":
                moment = from_ISO8601(saved)
                if isinstance(moment, datetime | time | timedelta):
                    return style.moment(moment)
                return Shown.of(moment, str(moment))
        if not math.isfinite(number := float(saved)):
            return Broken(f"the cell holds {number}, which is not a number.")
        if not style.is_date:
            return style.number(Decimal(f"{number:.{DIGITS_KEPT}g}") + 0)
        if abs(number) > _LAST_DAY or (number < 0 and not style.is_duration):
            return Broken(f"the cell has a date format, and {saved[:30]} is not a date.")
        return style.moment(from_excel(number, self._epoch, timedelta=style.is_duration))


class Archive:
    """The zip file. Reading is limited, because a small file can unpack to more XML than fits in memory."""

    def __init__(self, content: bytes) -> None:
        self._zip = zipfile.ZipFile(io.BytesIO(content))
        # Names are the same in any letter case, and some Windows programs write them with backslashes.
        self._members = {_normal(member.filename): member for member in self._zip.infolist()}
        self._room = PARSED_TIMES * config().max_batch_bytes
        self._room_with_empty_rows = UNPACKED_TIMES * config().max_batch_bytes

    def relations(self, path: str) -> dict[str, tuple[str, str]]:
        """The kind and the path of each part that the part at `path` refers to, by id."""
        folder, name = posixpath.split(path)
        return {
            each.attrib["Id"]: (
                posixpath.basename(each.attrib["Type"]),
                _normal(posixpath.join(folder, each.attrib["Target"].replace("\\", "/"))),
            )
            for each in fromstring(self.read(posixpath.join(folder, "_rels", f"{name}.rels")))
        }

    def read(self, path: str) -> bytes:
        """A part's XML, without long runs of empty rows. Pictures and pivot tables are never read, so may be large."""
        member = self._members[path]
        self._room_with_empty_rows -= member.file_size
        xml = io.BytesIO()
        held = 0
        with self._zip.open(member) as part:
            while min(self._room, self._room_with_empty_rows) >= 0 and (chunk := part.read(_CHUNK)):
                chunk = _without_empty_rows(chunk)
                self._room -= xml.write(chunk)
                held = (0 if _RELEASED.search(chunk) else held) + chunk.count(b"<")
                if held > MAX_TAGS_HELD:
                    raise Refused(
                        f"The workbook has over {MAX_TAGS_HELD:,} XML tags in one row or list, in {path}. "
                        "Copy the rows into a new workbook, or save it as CSV UTF-8."
                    )
        for room, times in ((self._room, PARSED_TIMES), (self._room_with_empty_rows, UNPACKED_TIMES)):
            if room < 0:
                limit = f"{times * config().max_batch_bytes:,} bytes, {times} times VIDIMA_MAX_BATCH_BYTES"
                raise Refused(f"The workbook unpacks to over {limit}. Split it.")
        return xml.getvalue()


def _without_empty_rows(chunk: bytes) -> bytes:
    """Formatting whole columns can save a million rows with no value. Parsing them would take most of the time."""
    first = _ROW_START.search(chunk)
    if not first or _NOT_ROW_OR_CELL.search(chunk, first.start(), chunk.rfind(b"<")):
        return chunk
    last = chunk.rfind(first[0] + b'r="')  # it states its line, so the rows before it need not be counted
    return chunk[: first.start()] + chunk[last:] if last >= 0 else chunk


def _elements(xml: bytes, *, released: str) -> Iterator[tuple[str, Element]]:
    """Each element as it ends, with its local name. Those named `released` are emptied afterwards."""
    for _, element in iterparse(io.BytesIO(xml)):
        yield (name := _name(element)), element
        if name == released:
            element.clear()


def _number_formats(styles: Element) -> dict[int, NumberFormat]:
    """By the index that a cell gives."""
    own = {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/*")}
    codes = BUILT_IN | own
    used = [codes.get(int(each.get("numFmtId", 0)), "General") for each in styles.iterfind("{*}cellXfs/*")]
    parsed = {code: NumberFormat(code) for code in set(used)}
    return {index: parsed[code] for index, code in enumerate(used)}


def _rich_text(element: Element) -> str:
    """Its runs joined, without the phonetic guides (rPh) that Japanese text carries."""
    runs = (part for child in element if _name(child) != "rPh" for part in child.iter())
    return _unescaped("".join(part.text or "" for part in runs if _name(part) == "t"))


def _unescaped(text: str) -> str:
    return str(unescape(text)).replace("\r\n", "\n")


def _is_hidden(element: Element, size: str) -> bool:
    return element.get("hidden") in _TRUE or float(element.get(size, 1)) == 0


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _normal(path: str) -> str:
    return posixpath.normpath(unquote(path).replace("\\", "/")).lstrip("/").lower()
