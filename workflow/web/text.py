"""Shows text from people and models so that what the reader sees is all that is there."""

import regex
from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe

# Joiners and variation selectors are part of the picture inside an emoji, so a whole emoji is matched first.
_EMOJI = r"\p{Extended_Pictographic}[\ufe0f\p{Emoji_Modifier}]?"
_VISIBLE = rf"{_EMOJI}(?:\u200d{_EMOJI})*|[0-9#*]\ufe0f\u20e3|\r\n|[\t\n]"
_HIDDEN = r"[\p{Cc}\p{Cf}\p{Cs}\p{Co}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\u2800]"
_SCAN = regex.compile(rf"(?:{_VISIBLE})(*SKIP)(*FAIL)|{_HIDDEN}")


def count_hidden(value: object) -> int:
    """In a text, or in all the keys and texts of a JSON value."""
    if isinstance(value, dict | list | tuple):
        return sum(map(count_hidden, value.items() if isinstance(value, dict) else value))
    return sum(1 for _ in _SCAN.finditer(value)) if isinstance(value, str) else 0


def marked(text: str) -> SafeString:
    """Escape `text`, and replace each invisible or direction-changing character with a label of its code point."""
    return mark_safe(_SCAN.sub(lambda found: f'<mark class="hidden-char">{_label(found[0])}</mark>', escape(text)))


def _label(character: str) -> str:
    return f"U+{ord(character):04X}"
