"""The lines of a text file, one at a time."""

import io
from collections.abc import Iterator
from dataclasses import dataclass

from workflow.batches.conventions import Unclear
from workflow.config import config
from workflow.errors import Refused


def longest_row() -> int:
    return 2 * config().max_value_bytes  # room for the largest value, with its quotes and escapes


def too_long(line: int) -> Refused:
    return Refused(f"Line {line} starts a row of over {longest_row():,} characters, twice VIDIMA_MAX_VALUE_BYTES.")


@dataclass(frozen=True)
class Text:
    content: bytes
    encoding: str

    def __iter__(self) -> Iterator[str]:
        longest = longest_row()
        try:
            file = io.TextIOWrapper(io.BytesIO(self.content), self.encoding)
            for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
                if len(line) > longest:
                    raise too_long(number)
                if "\0" in line:
                    raise UnicodeError(f"line {number} holds a null character")
                yield line.removeprefix("\ufeff")  # on any line, since files get joined end to end
        except LookupError as error:
            raise Unclear(f"{self.encoding} is not the name of a text encoding.", "encoding") from error
        except UnicodeError as error:
            raise Unclear(
                f"The file is not {self.encoding.upper()} text ({self._where(error)}).", "encoding"
            ) from error

    def _where(self, error: UnicodeError) -> str:
        if not isinstance(error, UnicodeDecodeError):
            return str(error)
        around = error.object[max(error.start - 20, 0) : error.end + 10]
        return f"at {repr(around).removeprefix('b')}"
