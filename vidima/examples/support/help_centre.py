"""Full-text search over the help centre of Fernhollow, an invented bank."""

import hashlib
import re
import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import NamedTuple

from vidima import Passage, tool

ARTICLES = Path(__file__).with_name("articles")
MAX_TERMS = 64
STOP_WORDS = re.compile(
    r"a|about|all|am|an|and|any|are|as|at|be|been|but|by|can|could|d|did|do|does|for|from|had|has|have|happened|hello|help|hi|i"
    r"|if|im|in|is|it|its|just|know|like|ll|m|me|my|need|of|on|or|our|please|re|s|should|so|some|something|tell|thanks|that|the"
    r"|there|this|to|ve|was|we|were|what|when|why|will|with|would|you|your"
)


class Article(NamedTuple):
    source: str
    title: str
    keywords: str
    body: str


@tool(version="1")
def knowledge_search(query: str) -> list[Passage]:
    return search(query)


def search(query: str, limit: int = 3) -> list[Passage]:
    """The best articles first. A score is BM25, and higher is better."""
    # Each word is quoted, so nothing that a customer types is read as query syntax.
    match = " OR ".join(f'"{term}"' for term in terms(query)[:MAX_TERMS])
    if not match:
        return []
    # A private copy of the index costs little, and leaves no connection to share between threads or across a fork.
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(_index())
        rows = db.execute(
            "SELECT source, title, body, -bm25(articles, 0, 2, 1.5, 0.3) AS score FROM articles"
            " WHERE articles MATCH ? ORDER BY score DESC, source LIMIT ?",
            (match, limit),
        ).fetchall()
    return [
        Passage(source=source, text=f"{title}\n\n{body}", score=round(score, 2), snapshot=snapshot())
        for source, title, body, score in rows
    ]


def terms(text: str) -> list[str]:
    """The distinct words of `text` that say what it is about."""
    plain = re.sub(r"\w+n['\u2019]t\b|\bcannot\b", "not", text.lower()[:10_000]).replace("topup", "top up")
    return [word for word in dict.fromkeys(re.findall(r"[^\W_]+", plain)) if not STOP_WORDS.fullmatch(word)]


@cache
def articles() -> tuple[Article, ...]:
    return tuple(_read(path) for path in sorted(ARTICLES.glob("*.md")))


@cache
def snapshot() -> str:
    """Names this edition of the help centre: any edit to any article changes it."""
    content = "\0".join(part for article in articles() for part in article)
    return f"sha256:{hashlib.sha256(content.encode()).hexdigest()[:16]}"


def _read(path: Path) -> Article:
    """An article is a heading, some paragraphs, and a last paragraph of keywords that only the search sees."""
    title, *body, keywords = (" ".join(block.split()) for block in path.read_text("utf-8").split("\n\n"))
    return Article(
        f"help/{path.stem}", title.removeprefix("# "), keywords.removeprefix("Keywords: "), "\n\n".join(body)
    )


@cache
def _index() -> bytes:
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE articles USING fts5(source UNINDEXED, title, keywords, body, tokenize=porter)")
        db.executemany("INSERT INTO articles VALUES (?, ?, ?, ?)", articles())
        db.commit()
        return db.serialize()
