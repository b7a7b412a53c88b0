"""Settings of the engine. Each is a `VIDIMA_*` variable, or a Django setting of the same name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, IPvAnyNetwork, PositiveFloat, PositiveInt, SecretStr
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class Config(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="VIDIMA_", env_ignore_empty=True, frozen=True)

    home: Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())] = Path(".vidima")
    workspaces: Path | None = None  # default: `workspaces` in the home folder
    marks: Path | None = None  # default: `marks` in the home folder
    flows: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)] = ()

    url: str = "http://localhost:8000"  # where people reach the site, for links in notices
    chat: SecretStr | None = None  # Apprise URLs: see review/chat.py

    model: str | None = None
    model_url: str | None = None
    model_price: str | None = None

    lease_seconds: PositiveFloat = 30
    slice_seconds: PositiveFloat = 10
    isolated_processes: PositiveInt = 16
    backoff_seconds: PositiveFloat = 1
    max_backoff_seconds: PositiveFloat = 300
    max_outage_seconds: Annotated[float, Field(ge=0, le=86_400)] = 1800
    spot_check_share: Annotated[float, Field(ge=0, le=1)] = 0.05

    seal_seconds: PositiveFloat = 5
    checkpoints: str | None = None  # a folder or URL
    checkpoints_token: SecretStr | None = None
    checkpoint_seconds: PositiveFloat = 300
    retention_seconds: PositiveFloat = 3600

    max_value_bytes: PositiveInt = 4 * 1024 * 1024
    max_file_bytes: PositiveInt = 50 * 1024 * 1024
    max_depth: PositiveInt = 64
    max_steps: PositiveInt = 10_000
    max_map_items: PositiveInt = 1_000
    max_batch_bytes: PositiveInt = 50 * 1024 * 1024
    max_batch_rows: PositiveInt = 100_000
    max_request_bytes: PositiveInt = 8 * 1024 * 1024
    api_calls_per_minute: PositiveInt = 1_200

    production: bool = False
    pgbouncer: bool | None = None  # default: ask the server
    webhook_networks: Annotated[tuple[IPvAnyNetwork, ...], NoDecode, BeforeValidator(_split_commas)] = ()


_current: Config | None = None


def config() -> Config:
    return _current or configure()


def configure(**overrides: Any) -> Config:
    """Read the environment again, with `overrides` on top."""
    global _current
    _current = Config(**overrides)
    return _current


@contextmanager
def overridden(**changes: Any) -> Iterator[None]:
    """Override settings for the whole process, until the block ends. For tests and simulations."""
    global _current
    before = config()
    _current = before.model_copy(update=changes)
    try:
        yield
    finally:
        _current = before
