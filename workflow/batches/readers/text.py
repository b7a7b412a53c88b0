"""The text of a file that a user saved, and its lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

import webencodings

from workflow.batches.readers.table import Unclear
from workflow.config import config
from workflow.errors import Refused

_LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r\n?|\n)?")
_OPENING_FENCE = re.compile(r"(\s*)```\w*[ \t]*(?=[\r\n])")
COMMENTS = ("#", "//")  # in JSON Lines, where no object can start so


def longest_row() -> int:
    return 2 * config().max_value_bytes  # room for the largest value, with its quotes and escapes


def too_long(line: int) -> Refused:
    return Refused(f"Line {line} starts a row of over {longest_row():,} characters, twice VIDIMA_MAX_VALUE_BYTES.")


def decode(content: bytes, encoding: str = "utf-8") -> str:
    """A byte-order mark overrides `encoding`."""
    text: str = webencodings.decode(content, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")[0]
    return text


def without_fence(text: str) -> str:
    """Text that was copied from Markdown, without the ``` lines around it. Line numbers stay the same."""
    if (opening := _OPENING_FENCE.match(text)) and text.rstrip().endswith(("\n```", "\r```")):
        return opening[1] + text[opening.end() : text.rindex("```")]
    return text


@dataclass(frozen=True)
class Text:
    """Its lines end in a line feed, whatever the file has."""

    whole: str

    def __iter__(self) -> Iterator[str]:
        longest = longest_row()
        for number, line in enumerate(_LINE.finditer(self.whole), 1):
            if line.end() - line.start() > longest:
                raise too_long(number)
            # A mark may start any line, since files get joined end to end.
            yield line[1].removeprefix("\ufeff") + ("\n" if line[2] else "")


def read_text(content: bytes, encoding: str) -> Text:
    try:
        "".encode(encoding)  # refuses codecs such as zlib, which are not for text
        whole = decode(content, encoding)
    except LookupError as error:
        raise Unclear(f"{encoding} is not the name of a text encoding.", "encoding") from error
    except UnicodeError as error:
        raise Unclear(f"The file is not {encoding.upper()} text ({_where(error)}).", "encoding") from error
    if "\0" in whole:
        line = whole.count("\n", 0, whole.index("\0")) + 1
        raise Unclear(f"The file is not {encoding.upper()} text (line {line} holds a null character).", "encoding")
    return Text(without_fence(whole))


def _where(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    around = error.object[max(error.start - 20, 0) : error.end + 10]
    return f"at {repr(around).removeprefix('b')}"
