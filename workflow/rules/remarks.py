"""The comments and reasons that people give."""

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
