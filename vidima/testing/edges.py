"""Which edges the tests of this process have taken."""

from collections.abc import Iterable, Iterator

Way = tuple[str, str, str]  # source, label, target

taken: dict[str, dict[Way, bool]] = {}  # by the flow's name and version


def note(flow: str, ways: Iterable[Way], took: Iterable[Way]) -> None:
    known = taken.setdefault(flow, {})
    known |= {way: False for way in ways if way not in known}
    known |= {way: True for way in took if way in known}


def all_taken() -> bool:
    return bool(taken) and all(all(ways.values()) for ways in taken.values())


def report() -> Iterator[str]:
    if not taken:
        yield "No test ran a flow with vidima.testing."
    for flow, ways in sorted(taken.items()):
        missed = [way for way, was_taken in ways.items() if not was_taken]
        yield f"{flow}: {len(ways) - len(missed)} of {len(ways)} edges taken" + (". Not taken:" if missed else "")
        yield from (f"  {source} --{label}--> {target}" for source, label, target in missed)
