"""A file's format is told by its first bytes, since a name can mislead and standard input has none."""

import re
from itertools import islice
from typing import IO

from workflow.batches.readers.csv import read_csv
from workflow.batches.readers.json_lines import read_json_lines
from workflow.batches.readers.table import LINES_SEARCHED, Conventions, Table, Wanted
from workflow.batches.readers.text import COMMENTS, read_text
from workflow.config import config
from workflow.errors import Refused

ZIP, OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
NOT_DATA = (*COMMENTS, "```")  # what may stand above JSON, and says nothing of the format


def read_within_limit(file: IO[bytes]) -> bytes:
    limit = config().max_batch_bytes
    content = file.read(limit + 1)
    if len(content) > limit:
        raise Refused(f"The file is larger than {limit:,} bytes (VIDIMA_MAX_BATCH_BYTES). Split it.")
    return content


def read_table(content: bytes, wanted: Wanted, conventions: Conventions) -> Table:
    if content.startswith(ZIP):
        from workflow.batches.readers.xlsx import read_xlsx  # slow to import

        return read_xlsx(content, wanted, sheet=conventions.sheet)
    if content.startswith(OLD_OFFICE):
        raise Refused("The file is an old xls workbook, or has a password. Save it as xlsx without one, or as CSV.")
    text = read_text(content, conventions.encoding)
    start = "".join(line[:200] for line in islice(text, LINES_SEARCHED) if not line.startswith(NOT_DATA))
    if re.match(r"\s*\[\s*\{", start):
        raise Refused("The file is a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    return (read_json_lines if re.match(r"\s*\{\s*[\"'}]", start) else read_csv)(text, wanted)
