"""Test flows with no database, broker or settings.

This package is also a pytest plugin, loaded wherever Vidima is installed, so its names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vidima.testing.plugin import pytest_addoption, pytest_configure  # noqa: F401

if TYPE_CHECKING:
    from vidima.testing.public import *  # noqa: F403

__all__ = [  # noqa: F405
    "REAL", "Cost", "Edge", "InTurn", "Recovery", "RecoveryError", "Scenario", "Thread", "Transition", "Unscripted",
    "check_recovery", "run_flow", "run_node",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'vidima.testing' has no attribute {name!r}")
        import_module("vidima.processes.shadows").refuse_shadows()
        return getattr(import_module("vidima.testing.public"), name)
