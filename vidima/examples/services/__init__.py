"""An HTTP service on loopback for the examples: payments, mail and a package registry, with a ledger of its own.

It writes its URL to a file in Vidima's home, where clients read it.
"""

import sys
from pathlib import Path


def service_command(home: Path) -> list[str]:
    return [sys.executable, "-m", "vidima.examples.services.server", "--home", str(home)]


def url_file(home: Path) -> Path:
    return home / "examples" / "services.url"


def published_url(home: Path) -> str | None:
    try:
        return url_file(home).read_text().strip()
    except FileNotFoundError:
        return None


def publish_url(home: Path, url: str) -> None:
    partial = url_file(home).with_suffix(".partial")
    partial.write_text(f"{url}\n")
    partial.replace(url_file(home))
