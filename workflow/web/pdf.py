"""Drawing the pages of a PDF as images, so that any browser can show them and nothing in the PDF runs.

PDFium reads the file in a process of its own, with limits and without the site's environment. This module is also
that process's script, so it imports nothing of Vidima.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
from typing import IO, NamedTuple

MAX_PAGES = 500
WIDTH, MAX_HEIGHT = 1600, 8000  # pixels
SECONDS, MEMORY_BYTES = 60, 2 * 2**30

_at_once = threading.BoundedSemaphore(2)
_INHERITED = ("PYTHONPATH", "PYTHONHOME", "HOME", "LD_LIBRARY_PATH")


class Undrawable(Exception):
    """The PDF is damaged, needs a password, lacks that page, or takes too much time or memory."""


class Pages(NamedTuple):
    total: int
    sizes: list[tuple[int, int]]  # in pixels, of the first `MAX_PAGES`


def pages_of(pdf: IO[bytes]) -> Pages:
    return Pages(*json.loads(_in_a_process(pdf)))


def page_as_jpeg(pdf: IO[bytes], number: int) -> bytes:
    return _in_a_process(pdf, str(number))


def _in_a_process(pdf: IO[bytes], *arguments: str) -> bytes:
    environment = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    with _at_once, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(pdf, copy)
        copy.seek(0)
        command = [sys.executable, "-P", __file__, *arguments]
        try:
            done = subprocess.run(
                command, stdin=copy, capture_output=True, env=environment, timeout=SECONDS, check=True
            )
        except subprocess.SubprocessError:
            raise Undrawable from None
    return done.stdout


def _scale(width: float, height: float) -> float:
    return min(WIDTH / width, MAX_HEIGHT / height)


def _main(number: int | None) -> None:
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    import pypdfium2

    document = pypdfium2.PdfDocument(sys.stdin.buffer)
    if number is None:
        sizes = (document.get_page_size(index) for index in range(min(len(document), MAX_PAGES)))
        json.dump([len(document), [[round(side * _scale(*size)) for side in size] for size in sizes]], sys.stdout)
        return
    document.init_forms()  # or what was typed into a form's fields would not show
    page = document[number - 1]
    page.render(scale=_scale(*page.get_size())).to_pil().convert("RGB").save(sys.stdout.buffer, "JPEG", quality=85)


if __name__ == "__main__":
    _main(int(sys.argv[1]) if sys.argv[1:] else None)
