"""Saying where a fault lies."""

from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

from workflow.errors import Unverified
from workflow.rules.chain import INSTALLATION

# What reading data of the wrong shape can raise.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


def chain_name(chain: UUID) -> str:
    return "the installation's chain" if chain == INSTALLATION else f"thread {chain}"


@contextmanager
def within(place: str) -> Iterator[None]:
    """Put `place` before any fault found inside. Data too malformed to check is a fault like any other."""
    try:
        yield
    except Unverified as fault:
        raise Unverified(f"{place}: {fault}") from fault.__cause__
    except MALFORMED as error:
        raise Unverified(f"{place}: malformed data ({type(error).__name__})") from error
