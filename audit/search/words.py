"""Splits text into the terms that are indexed and searched for. This is done in Python, so both databases agree.

A term is a word, or up to four words with the punctuation that joins them. So `INV-2024-0042` is found by `0042` and by
the whole reference, and that reference does not find a text that merely has its three words.
"""

import re
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

from workflow.errors import Refused

MAX_QUERY_LENGTH = 200
WORDS_PER_TERM = 4
_CHUNKS_BEFORE, _CHUNKS_AFTER, _EXCERPT_SIDE = 6, 16, 80

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul put no space after each word, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af"
# From Devanagari to Sinhala, without the full stops. Their vowel signs are parts of words, but `\w` omits them.
_INDIC = "\u0900-\u0963\u0966-\u0dff"
_WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]+|[{_INDIC}])+|[{_UNSPACED}]")
# Unicode does not decompose these.
_PLAIN = {"ø": "o", "ł": "l", "đ": "d", "ð": "d", "ħ": "h", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"}
_PLAIN |= dict.fromkeys("\u2018\u2019\u02bc", "'") | dict.fromkeys("\u2010\u2012\u2013\u2014\u2212", "-")


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        letters = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        kept = (each for each in letters if not unicodedata.combining(each) and unicodedata.category(each) != "Cf")
        self[code] = unicodedata.normalize("NFC", "".join(_PLAIN.get(each, each) for each in kept))
        return self[code]


_FOLDING = _Folding()


def folded(text: str) -> str:
    """Without case, accents and invisible characters."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text).translate(_FOLDING)


def terms_in(text: str) -> set[str]:
    terms = set()
    for chunk in set(folded(text).split()):
        if chunk.isascii() and chunk.isalnum():
            terms.add(chunk)
        else:
            words = _spans(chunk)
            for length in range(1, min(len(words), WORDS_PER_TERM) + 1):
                terms.update(_runs(chunk, words, length))
    return terms


def terms_of_query(query: str) -> set[str]:
    """The terms that a thread must all have. No character is an operator."""
    if len(query) > MAX_QUERY_LENGTH:
        raise Refused(f"A search can have at most {MAX_QUERY_LENGTH} characters.")
    terms: set[str] = set()
    for chunk in folded(query).split():
        if words := _spans(chunk):
            terms.update(_runs(chunk, words, min(len(words), WORDS_PER_TERM)))
    return terms


def _spans(chunk: str) -> list[tuple[int, int]]:
    return [word.span() for word in _WORD.finditer(chunk)]


def _runs(chunk: str, words: list[tuple[int, int]], length: int) -> Iterator[str]:
    return (chunk[start:end] for (start, _), (_, end) in zip(words, words[length - 1 :], strict=False))


class Excerpt(NamedTuple):
    before: str
    match: str
    after: str


def excerpt(text: str, terms: set[str]) -> Excerpt | None:
    """The first place where the text has one of the terms."""
    plain = folded(text)
    if not any(term in plain for term in terms):
        return None
    chunks = text.split()
    for index, chunk in enumerate(chunks):
        if any(term in folded(chunk) for term in terms) and terms & terms_in(chunk):
            first, end = max(index - _CHUNKS_BEFORE, 0), index + 1 + _CHUNKS_AFTER
            before, after = " ".join(chunks[first:index]), " ".join(chunks[index + 1 : end])
            opening = "…" if first or len(before) > _EXCERPT_SIDE else ""
            closing = "…" if end < len(chunks) or len(after) > _EXCERPT_SIDE else ""
            return Excerpt(opening + before[-_EXCERPT_SIDE:], chunk[:MAX_QUERY_LENGTH], after[:_EXCERPT_SIDE] + closing)
    return None
