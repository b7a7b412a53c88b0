"""SVG elements, and their colours. All of it is attributes, which a policy that forbids inline styles allows."""

import unicodedata
from xml.etree.ElementTree import Element, SubElement

from workflow.drawing.layout import Point

# For a picture on its own: light, then dark. In a page, the stylesheet's tokens of the same names apply.
_COLOURS = {
    "surface": ("#ffffff", "#17181c"),
    "line-strong": ("#c9cad3", "#41444f"),
    "text": ("#1a1b22", "#e9eaee"),
    "muted": ("#5e616e", "#9b9faa"),
    "accent": ("#4f46c8", "#a7a3fb"),
    "good": ("#17703f", "#62cf93"),
    "warn": ("#875400", "#ecb856"),
    "bad": ("#b4232c", "#ff8e8e"),
    "info": ("#1e5bbf", "#84b4ff"),
    "alarm": ("#a3277f", "#f396d6"),
}
_PAINTS = ("fill", "stroke")


def add(parent: Element, tag: str, text: str | None = None, **attributes: str | float) -> Element:
    """`fill` and `stroke` take a colour's name; `apply_colours` spells them out at the end."""
    spelled = {
        name.rstrip("_").replace("_", "-"): value if isinstance(value, str) else number(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, spelled)
    element.text = text and "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in text)
    return element


def group(parent: Element, *, href: str, hint: str, **attributes: str) -> Element:
    element = add(parent, "a", None, href=href, **attributes) if href else add(parent, "g", None, **attributes)
    add(element, "title", hint)
    return element


def number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")


def pair(point: Point) -> str:
    return f"{number(point.x)} {number(point.y)}"


def text_width(text: str, font_size: float) -> int:
    """An estimate that errs on the wide side, since the font is the viewer's."""
    return round(font_size * sum(map(_ems, text)))


def _ems(char: str) -> float:
    if char in "mwMW%" or unicodedata.east_asian_width(char) in "WF":
        return 1.0
    return 0.36 if char in "fijlrt .,:" else 0.74 if char.isupper() else 0.63


def apply_colours(root: Element, *, standalone: bool) -> None:
    for element in root.iter():
        for paint in _PAINTS:
            if (name := element.get(paint)) in _COLOURS:
                element.set(paint, _COLOURS[name][0] if standalone else f"var(--{name})")
    if standalone:
        rules = (f'.flow [{p}="{light}"]{{{p}:{dark}}}' for light, dark in _COLOURS.values() for p in _PAINTS)
        add(root, "style", f"@media screen and (prefers-color-scheme:dark){{{''.join(rules)}}}")
