"""Comments and reasons: checking those that people give, and shortening any to one line."""

from workflow.errors import Refused

MAX_REMARK_LENGTH = 10_000


def checked_remark(text: str, *, needed_for: str | None = None, noun: str = "reason") -> str:
    """The text as it was given, or "" where it is blank."""
    if len(text) > MAX_REMARK_LENGTH:
        raise Refused(f"A {noun} can have at most {MAX_REMARK_LENGTH:,} characters.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise Refused(f"The {noun} is not valid Unicode text.") from None
    if needed_for and not text.strip():
        raise Refused(f"{needed_for} needs a {noun}.")
    return text if text.strip() else ""


def one_line(text: str, limit: int = 500) -> str:
    """A summary that any database stores. The full text stays in its blob."""
    line = " ".join(text[: limit * 2].replace("\0", "\N{SYMBOL FOR NULL}").split())
    return (line if len(line) <= limit else line[: limit - 1] + "…").encode(errors="replace").decode()
