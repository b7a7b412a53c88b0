"""Opening a workbook, whose few zipped bytes can stand for more XML than a process could hold."""

import io
import re
import zipfile
from typing import IO, Any

from openpyxl.reader.excel import ExcelReader

from workflow.config import config
from workflow.errors import Refused

UNPACKED_TIMES = 2  # the limit on a file's bytes, for the XML inside it
MAX_TAGS_HELD = 250_000
# openpyxl lets go of each row and each shared text once it is read. All else it holds.
_LETS_GO = re.compile(rb"[/:](?:row|si)>")


def open_workbook(content: bytes, *, results: bool) -> Any:
    archive = _BoundedZip(io.BytesIO(content))
    limit = UNPACKED_TIMES * config().max_batch_bytes
    if sum(member.file_size for member in archive.infolist()) > limit:
        raise Refused(f"The workbook unpacks to over {limit:,} bytes, twice VIDIMA_MAX_BATCH_BYTES. Split it.")
    reader = ExcelReader(io.BytesIO(content), read_only=True, data_only=results, keep_links=False)
    reader.archive = archive
    reader.read()
    return reader.wb


class _BoundedZip(zipfile.ZipFile):
    """Checks a part when openpyxl asks for it, so pictures and pivot tables, which it skips, may be large."""

    def open(self, name: Any, *args: Any, **options: Any) -> IO[bytes]:
        with super().open(name) as part:
            held = 0
            while chunk := part.read(2**18):
                held = (0 if _LETS_GO.search(chunk) else held) + chunk.count(b"<")
                if held > MAX_TAGS_HELD:
                    raise Refused(
                        f"The workbook has over {MAX_TAGS_HELD:,} XML tags in one row or list, in {name}. "
                        "Copy the rows into a new workbook, or save it as CSV UTF-8."
                    )
        return super().open(name, *args, **options)
