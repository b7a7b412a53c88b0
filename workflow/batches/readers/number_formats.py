"""What a workbook's cell shows under its number format (ECMA-376 part 1, 18.8.31)."""

import operator
import re
from calendar import day_abbr, day_name, month_abbr, month_name
from datetime import datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import cached_property
from typing import NamedTuple

from openpyxl.styles.numbers import BUILTIN_FORMATS

from workflow.batches.readers.table import Broken, Shown, TextOnly

BUILT_IN = {
    **BUILTIN_FORMATS,
    44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)',  # openpyxl's lacks the semicolons
    # East Asian and Thai formats, which a file gives by number alone.
    **dict.fromkeys([*range(27, 37), *range(50, 59), *range(71, 75), 77, 81], "yyyy-mm-dd h:mm"),
    **dict.fromkeys([32, 33, 75, 76, 78, 80], "h:mm:ss"),
    59: "0",
    60: "0.00",
    61: "#,##0",
    62: "#,##0.00",
    67: "0%",
    68: "0.00%",
    79: "[h]:mm:ss",
}
DIGITS_KEPT = 15  # a spreadsheet's precision; later digits are floating-point error
LONGEST_CODE = 255

_TOKEN = re.compile(
    r"""
      "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^]-]*)[^]]*]
    | \[(?P<condition>(?:[<>]=?|=|<>)\s*-?\d*\.?\d+)] | \[(?P<elapsed>h+|m+|s+)] | \[(?P<colour>[^]]*)]
    | (?P<general>general) | (?P<exponent>e[-+]) | (?P<clock>am/pm|a/p|h+|s+) | (?P<calendar>y+|m+|d+)
    | (?P<era>g+|e+|b+) | [_*](?P<padding>.)
    | (?P<digit>[0#?]) | (?P<point>\.) | (?P<comma>,) | (?P<percent>%) | (?P<slash>/(?:[1-9]\d*)?)
    | (?P<text>@) | (?P<end>;) | (?P<literal>.)
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_ROUNDING = Context(prec=2 * LONGEST_CODE, rounding=ROUND_HALF_UP)
_NUMERIC = ("digit", "point", "general", "slash")
_PUNCTUATION = " \xa0\u202f()+-\u2212"
_INVISIBLE = Broken("its number format hides its value. Give the cell a format that shows it.")


class Token(NamedTuple):
    kind: str
    text: str


class NumberFormat:
    """A format code. Its sections are for positive numbers, negative numbers, zero and text."""

    def __init__(self, code: str) -> None:
        parts: list[list[Token]] = [[]]
        for found in _TOKEN.finditer(code[:LONGEST_CODE] or "General"):
            kind = str(found.lastgroup)
            if kind == "end":
                parts.append([])
            elif kind != "padding":
                parts[-1].append(Token("literal" if kind in ("quoted", "escaped", "currency") else kind, found[kind]))
        sections = [Section(tokens) for tokens in parts]
        self._for_text = sections.pop() if len(sections) > 3 or "text" in sections[-1].kinds else None
        self._sections = sections or [Section([Token("general", "")])]
        self.is_date = bool(self._sections[0].kinds & {"calendar", "clock", "elapsed"})
        self.is_duration = "elapsed" in self._sections[0].kinds

    def text(self, text: str) -> str:
        if not self._for_text or not text:
            return text
        return self._for_text.around(text) or _INVISIBLE

    def number(self, number: Decimal) -> str:
        if number.adjusted() >= DIGITS_KEPT:
            return Broken(
                f"a spreadsheet keeps {DIGITS_KEPT} digits of a number, and this one has more. "
                "Format the column as text, and enter the values again."
            )
        first, *others = self._sections
        if first.condition:
            section = next((each for each in self._sections if each.accepts(number)), self._sections[-1])
            return section.show(number, adds_minus=not section.has_minus)
        if number < 0 and others:
            return others[0].show(number, adds_minus=False)
        return (others[1] if number == 0 and len(others) > 1 else first).show(number, adds_minus=True)

    def moment(self, value: datetime | time | timedelta) -> str:
        """A whole date is written in ISO 8601, since the order that a person saw can depend on their computer."""
        section = self._sections[0]
        if isinstance(value, timedelta):
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return Shown.of(value, f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}")
        if isinstance(value, time):
            return Shown.of(value, str(value))
        parts = {text[0].lower() for kind, text in section.tokens if kind == "calendar"}
        if "clock" in section.kinds and parts <= {"m"}:
            return Shown.of(value.time(), str(value.time()))
        if "clock" in section.kinds or not parts:
            return Shown.of(value, str(value).removesuffix(" 00:00:00"))
        if len(parts) == 3 or "era" in section.kinds:
            return Shown.of(value, str(value.date()))
        return Shown.of(value, "".join(_date_part(token, value) for token in section.tokens))


class Section:
    def __init__(self, tokens: list[Token]) -> None:
        self.kinds = {token.kind for token in tokens}
        self.condition = next((text for kind, text in tokens if kind == "condition"), "")
        self.tokens = [token for token in tokens if token.kind not in ("condition", "colour")]
        places = [at for at, token in enumerate(self.tokens) if token.kind in _NUMERIC]
        start, end = (places[0], places[-1] + 1) if places else (len(self.tokens),) * 2
        self._body = self.tokens[start:end]
        self._before = "".join(text for kind, text in self.tokens[:start] if kind != "comma")
        self._after = "".join(text for kind, text in self.tokens[end:] if kind != "comma")
        self._unit = self._before.strip(_PUNCTUATION) + self._after.strip(_PUNCTUATION)
        self.has_minus = bool(re.search(r"^\W*[-\u2212]|[-\u2212]\W*$|\(.*0.*\)$", f"{self._before}0{self._after}"))

        point = next((at for at, token in enumerate(self._body) if token.kind == "point"), len(self._body))
        self._whole, self._fraction = self._body[:point], self._body[point + 1 :]
        # A comma after the last digit, or just before the point, divides by a thousand.
        self._thousands = sum(kind == "comma" for kind, _ in self.tokens[end:])
        while self._whole and self._whole[-1].kind == "comma":
            self._whole.pop()
            self._thousands += 1

    def accepts(self, number: Decimal) -> bool:
        limit = self.condition.lstrip("<>=")
        return not limit or _COMPARISONS[self.condition.removesuffix(limit)](number, Decimal(limit))

    def around(self, text: str) -> str:
        return "".join(text if kind == "text" else literal for kind, literal in self.tokens)

    def show(self, number: Decimal, *, adds_minus: bool) -> str:
        if not self._body:
            return self._in_words(number)
        size = abs(number).scaleb(2 * ("percent" in self.kinds) - 3 * self._thousands)
        if self.kinds & {"general", "exponent", "slash"} and not self._is_code:
            digits = f"{size:f}"
        else:
            places = sum(kind == "digit" for kind, _ in self._fraction)
            size = size.quantize(Decimal(1).scaleb(-places), context=_ROUNDING)
            digits = self._digits(size)
        minus = "-" if adds_minus and number < 0 and size else ""
        text = f"{minus}{self._before}{digits}{self._after}".strip() or "0"
        if (size or self._is_scaled) and (doubt := self._doubt(number, is_signed=bool(minus) or self.has_minus)):
            return TextOnly.of(text, f"the cell shows {text!r} and holds {number:f}. {doubt}")
        cell = Shown.of(number if size == abs(number) else size.copy_sign(number) + 0, text)
        cell.unit = self._unit
        cell.is_rounded = cell.value != number
        return cell

    @cached_property
    def _is_code(self) -> bool:
        """Whether a slash stands between digits as in 000/00, and not in a fraction."""
        return {text for kind, text in self._body if kind in ("digit", "slash")} == {"0", "/"}

    @cached_property
    def _is_scaled(self) -> bool:
        between = "".join(text for kind, text in self._body if kind == "literal")
        return bool(self._thousands or "%" in self._unit or between.strip(_PUNCTUATION + ",'"))

    def _doubt(self, number: Decimal, *, is_signed: bool) -> str:
        if "%" in self._unit:
            return "Write the number that is meant, without the percent sign."
        is_marked = is_signed or (number < 0 and "colour" in self.kinds)
        if self._is_scaled or is_marked != (number < 0):
            return "Write the number that is meant, in a plain number format."
        return ""

    def _in_words(self, number: Decimal) -> str:
        """A section with no digits, such as an accountant's dash for zero."""
        words = self._before.strip()
        if not number:
            return Shown.of(number, words or "0")
        doubt = f"the cell shows {words!r} and holds {number:f}. Give it a plain number format."
        return TextOnly.of(words, doubt) if words else _INVISIBLE

    def _digits(self, size: Decimal) -> str:
        whole, _, fraction = f"{size:f}".partition(".")
        zeros = "".join(text for kind, text in self._whole if kind == "digit").lstrip("#?")
        whole = whole.lstrip("0").zfill(len(zeros))
        if any(kind == "comma" for kind, _ in self._whole):
            whole = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole)
        else:
            whole = _laid_out(whole, self._whole)
        needed = "".join(text for kind, text in self._fraction if kind == "digit").rstrip("#?")
        fraction = fraction.rstrip("0").ljust(len(needed), "0")
        return f"{whole}.{fraction}" if fraction else whole


def _laid_out(digits: str, tokens: list[Token]) -> str:
    """Digits fill their places from the right, around any literal text. The first place takes those left over."""
    left = list(digits)
    shown = [text if kind != "digit" else left.pop() if left else "" for kind, text in reversed(tokens)]
    return "".join([*left, *reversed(shown)]).strip(",")


def _date_part(token: Token, day: datetime) -> str:
    if token.kind != "calendar":
        return token.text
    spellings = {
        "y": [f"{day:%y}", f"{day:%y}", str(day.year), str(day.year)],
        "m": [str(day.month), f"{day:%m}", month_abbr[day.month], month_name[day.month]],
        "d": [str(day.day), f"{day:%d}", day_abbr[day.weekday()], day_name[day.weekday()]],
    }
    return spellings[token.text[0].lower()][min(len(token.text), 4) - 1]
