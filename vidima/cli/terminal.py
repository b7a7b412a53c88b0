"""Results for a terminal. Text from people and models must not be able to steer it."""

import json
from collections.abc import Iterable, Sequence

import click


def printable(text: object, *, width: int | None = None) -> str:
    """On one line, with control characters spelled out."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in " ".join(str(text).split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def print_table(rows: Iterable[Sequence[object]], *, indent: str = "") -> None:
    """Aligned with spaces alone, so that grep and cut can read it."""
    table = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_json_array(values: Iterable[object]) -> None:
    """One value a line, as they come, so that a long list is never held in memory."""
    click.echo("[", nl=False)
    for index, value in enumerate(values):
        click.echo(f"{',' if index else ''}\n{json.dumps(value)}", nl=False)
    click.echo("\n]")


def dollars(usd: str | None) -> str:
    return "unknown" if usd is None else f"${usd}"
