from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from workflow.definition.codec import problems_in
from workflow.errors import FlowError


@with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
class Settings(TypedDict, total=False):
    """How a model samples. One that is left out takes the provider's default."""

    temperature: float
    top_p: float
    top_k: int
    seed: int
    presence_penalty: float
    frequency_penalty: float
    stop_sequences: list[str]
    thinking: bool | Literal["minimal", "low", "medium", "high"]


_SETTINGS = TypeAdapter(Settings)


def checked(settings: Settings) -> dict[str, Any]:
    try:
        return dict(sorted(_SETTINGS.validate_python(settings).items()))
    except ValidationError as error:
        raise FlowError(f"A model cannot take these settings: {problems_in(error)}.") from None


def for_the_log(settings: dict[str, Any]) -> dict[str, Any]:
    """An event holds no floats, no integer past 2**53 and no content. The stored request has the settings whole."""
    return {
        name: repr(value) if isinstance(value, float) or name == "seed" else value
        for name, value in settings.items()
        if name != "stop_sequences"
    }
