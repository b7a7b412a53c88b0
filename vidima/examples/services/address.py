"""The file through which the service tells its clients where it listens."""

from pathlib import Path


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
