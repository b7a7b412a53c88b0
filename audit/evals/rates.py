from dataclasses import dataclass
from math import sqrt
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class PassRate:
    passed: int
    total: int  # errors count here: what did not run did not pass

    @property
    def share(self) -> float:
        return self.passed / self.total if self.total else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%. Unlike the normal one, it has a width when every trial passes."""
        if not self.total:
            return 0.0, 1.0
        centre = self.passed + Z**2 / 2
        reach = Z * sqrt(self.passed * (1 - self.share) + Z**2 / 4)
        low, high = ((centre + sign * reach) / (self.total + Z**2) for sign in (-1, 1))
        return max(low, 0.0), min(high, 1.0)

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
