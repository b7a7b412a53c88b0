import sys
from types import ModuleType

import pytest

from tests.docs.pages import Page


class Code:
    """Runs a page's Python blocks in one module. Tracebacks name the page and its lines."""

    def __init__(self, page, module):
        self._page, self._names = page, vars(module)
        self.not_run = page.python

    def __getattr__(self, name):
        return self._names[name]

    def run(self, words, **given):
        """Run the first block that has `words`. `given` is what it takes for granted."""
        block = next(block for block in self._page.python if words in block.code)
        self._names.update(given)
        exec(compile("\n" * block.line + block.code, self._page.path, "exec"), self._names)
        self.not_run = [other for other in self.not_run if other != block]


@pytest.fixture
def code(request, monkeypatch):
    """The blocks of the page that the test is named for. It must run them all."""
    page = Page(request.node.originalname.removeprefix("test_").replace("_", "-").replace("readme", "README"))
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    if page.name not in ("README", "flows", "gates", "files"):  # these show their own imports
        exec(PRELUDE, vars(module))
    code = Code(page, module)
    yield code
    assert [f"{page.path.name}:{block.line}" for block in code.not_run] == []


PRELUDE = """
import asyncio
from datetime import timedelta
from decimal import Decimal

import vidima
from vidima import *
from vidima.testing import *
"""
