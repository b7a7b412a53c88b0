"""Durable AI workflows that stop for a person and can be explained later.

Names load on first use, so importing this package is quick and needs no Django settings.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vidima import aio as aio
    from vidima.public import *  # noqa: F403
else:
    _FUNCTIONS = ("cancel", "events", "home", "result", "send", "start", "status", "tool")

    def __getattr__(name: str) -> object:
        # `from vidima import cli` asks here first; a submodule's name must fall through without loading anything.
        if name == "__all__" or name[0].isupper() or name in _FUNCTIONS:
            import_module("vidima.processes.shadows").refuse_shadows()
            public = import_module("vidima.public")
            if name == "__all__" or name in public.__all__:
                return globals().setdefault(name, getattr(public, name))  # so that the next use does not come here
        if name == "aio":
            import_module("vidima.processes.shadows").refuse_shadows()
            return import_module("vidima.aio")
        raise AttributeError(f"module 'vidima' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
