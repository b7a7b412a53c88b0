"""What `vidima demo` needs from the examples."""

import sys
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

# Each is a package with a flow at its top level, and a `samples` module that has a `seed` like the one below.
FLOWS = (
    "vidima.examples.support",
    "vidima.examples.agent",
    "vidima.examples.release",
)


def service_command(home: Path) -> list[str]:
    return [sys.executable, "-m", "vidima.examples.services", "--home", str(home)]


def seed(accounts: Mapping[str, str]) -> None:
    """Start every example's sample threads. `accounts` maps a role to a username. A second call changes nothing.

    Django must be set up, and workers running.
    """
    for example in FLOWS:
        import_module(f"{example}.samples").seed(accounts)
    import_module("vidima.examples.sample_evals").seed()
