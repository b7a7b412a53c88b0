from dataclasses import dataclass

from review.intervals import wilson_interval


@dataclass(frozen=True)
class PassRate:
    passed: int
    total: int  # errors count here: what did not run did not pass

    @property
    def share(self) -> float:
        return self.passed / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.passed, self.total)

    @property
    def percent(self) -> str:
        return _percent(self.share)

    @property
    def range(self) -> str:
        return " to ".join(map(_percent, self.interval))


def _percent(share: float) -> str:
    """Never rounded up to 100%, nor down to 0%."""
    rounded = round(share * 100)
    return f"{rounded if round(share, 9) in (0, 1) else min(max(rounded, 1), 99)}%"
