"""Says in words what a regular expression asks for, because the people who fill in forms do not read them."""

import re

_MISMATCH = re.compile(r"String should match pattern '(.*)'", re.DOTALL)
_PIECE = re.compile(
    r"(?P<literal>(?:(?:[\w @#:/,-]|\\[-./+#@ ])(?![{+*?]))+)"
    r"|(?P<kind>\\d|\[[^]]+])(?:\{(?P<least>\d+)(?P<range>,(?P<most>\d*))?}|(?P<plus>\+))?"
)
_KINDS = {
    r"\d": ("digit", "digits"),
    "[0-9]": ("digit", "digits"),
    "[A-Z]": ("capital letter", "capital letters"),
    "[a-z]": ("small letter", "small letters"),
    **dict.fromkeys(["[A-Za-z]", "[a-zA-Z]"], ("letter", "letters")),
    **dict.fromkeys(["[A-Z0-9]", "[0-9A-Z]"], ("capital letter or digit", "capital letters or digits")),
    **dict.fromkeys(["[a-z0-9]", "[0-9a-z]"], ("small letter or digit", "small letters or digits")),
    **dict.fromkeys(["[A-Za-z0-9]", "[a-zA-Z0-9]"], ("letter or digit", "letters or digits")),
}
_UNDESCRIBED = "This is not in the expected form. Check it for typing mistakes and extra spaces."


def without_pattern(message: str) -> str:
    """One of pydantic's messages, with any regular expression replaced."""
    return _MISMATCH.sub(lambda found: _describe(found[1]), message)


def _describe(pattern: str) -> str:
    """Only a sequence of fixed texts and runs of letters or digits is described."""
    body = pattern.removeprefix("^").removesuffix("$")
    pieces = list(_PIECE.finditer(body))
    is_whole = bool(pieces) and "".join(piece[0] for piece in pieces) == body
    if not is_whole or any(piece["kind"] not in (None, *_KINDS) for piece in pieces):
        return _UNDESCRIBED
    return f"Write {', then '.join(map(_words, pieces))}."


def _words(piece: re.Match[str]) -> str:
    if piece["literal"]:
        return "“{}”".format(piece["literal"].replace("\\", ""))
    one, several = _KINDS[piece["kind"]]
    least = piece["least"] or "1"
    if piece["most"]:
        return f"{least} to {piece['most']} {several}"
    if piece["plus"] or piece["range"]:
        return f"{least} or more {several}"
    return f"{least} {one if least == '1' else several}"
