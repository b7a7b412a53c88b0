from dataclasses import asdict, dataclass

MOST_TOKENS = 10**8  # far above any context window, and within an integer column


@dataclass(frozen=True)
class Usage:
    """The tokens of one call. The two totals include their parts, whichever way a provider reports them."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def parts(self) -> dict[str, int]:
        return {name: n for name, n in asdict(self).items() if n and name not in ("input_tokens", "output_tokens")}

    @property
    def is_credible(self) -> bool:
        return (
            all(type(count) is int and 0 <= count <= MOST_TOKENS for count in asdict(self).values())
            and self.input_tokens >= max(1, self.cached_tokens + self.cache_write_tokens)
            and self.output_tokens >= self.reasoning_tokens
        )
