"""`Model`, which names a model and its settings, and `StandIn`, which replaces one with a function."""

import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any, Literal, Unpack

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from workflow.calls.endpoints import is_openai_reasoning_model
from workflow.calls.messages import Completion, Conversation, Message
from workflow.calls.prices import MAX_TOKENS, Price, Tariff, Usage
from workflow.config import config
from workflow.definition.codec import problems_in
from workflow.definition.limits import Limit, checked_limits
from workflow.errors import Fatal, FlowError

PROVIDERS = ("openai", "anthropic", "google")
DEFAULT_SERVER_KEY = "VIDIMA_MODEL_KEY"

DEFAULT_MAX_TOKENS = 1024
# Above Anthropic's largest thinking budget, and below the limit from which its SDK insists on streaming.
REASONING_MAX_TOKENS = 20_000
_REASONS_BY_DEFAULT = re.compile(
    r"gemini-(2\.5|[3-9]|flash|pro)|gemma-?[4-9]|gpt-oss|deepseek-(r1|v[4-9]|flash)|qwq|qwen-?3(?!.*(coder|instruct))"
    r"|glm-?(4\.[5-9]|[5-9])|kimi-k(2\.|[3-9])|minimax-m|magistral|grok-[4-9]|thinking|(?<!non-)reason"
)

_named: set[tuple[str, str | None]] = set()  # each model that the flows have named, with its server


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


def _validated(settings: Settings) -> dict[str, Any]:
    try:
        return dict(sorted(_SETTINGS.validate_python(settings).items()))
    except ValidationError as error:
        raise FlowError(f"A model cannot take these settings: {problems_in(error)}.") from None


def for_the_log(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings for an event, which holds no floats, integers above 2**53 or content. The request has them all."""
    return {
        name: repr(value) if isinstance(value, float) or name == "seed" else value
        for name, value in settings.items()
        if name != "stop_sequences"
    }


class Model:
    """`name` is "provider:model"; with `base_url`, a model on a chat-completions server. Default: VIDIMA_MODEL.

    `key_variable` names the environment variable that holds the API key, where it is not the provider's usual one.
    `max_tokens` includes reasoning, so its default is larger for a model that reasons.
    """

    stand_in = False

    def __init__(
        self,
        name: str | None = None,
        *,
        base_url: str | None = None,
        max_tokens: int | None = None,
        price: Price | None = None,
        key_variable: str | None = None,
        timeout: timedelta = timedelta(minutes=5),
        limits: Sequence[Limit] = (),
        **settings: Unpack[Settings],
    ) -> None:
        if max_tokens is not None and (type(max_tokens) is not int or not 1 <= max_tokens <= MAX_TOKENS):
            raise FlowError(f"`max_tokens` must be a whole number from 1 to {MAX_TOKENS:,}, not {max_tokens!r}.")
        if not (isinstance(timeout, timedelta) and timeout > timedelta(0)):
            raise FlowError(f"A model's `timeout` must be a positive timedelta, not {timeout!r}.")
        if not isinstance(price, Price | None):
            raise FlowError(f"A model's `price` must be a `Price(input=..., output=...)`, not {price!r}.")
        self._name, self._base_url, self._price, self._key_variable = name, base_url, price, key_variable
        self.given_max_tokens, self.timeout = max_tokens, timeout
        self.limits = checked_limits(limits, f"the model {name or 'named by VIDIMA_MODEL'}")
        self._sampling = _validated(settings)
        if name and not self.stand_in:
            _named.add((name, base_url))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name or 'named by VIDIMA_MODEL'}>"

    @staticmethod
    def configured() -> bool:
        """Whether VIDIMA_MODEL names a default model."""
        return config().model is not None

    @property
    def has_name(self) -> bool:
        return bool(self._name or config().model)

    @property
    def name(self) -> str:
        if name := self._name or config().model:
            return name
        raise Fatal("no model is named; set VIDIMA_MODEL, or pass `model=`")

    @property
    def max_tokens(self) -> int:
        if self.given_max_tokens:
            return self.given_max_tokens
        reasons = self._sampling.get("thinking") or (self.has_name and _reasons_by_default(self.bare_name))
        return REASONING_MAX_TOKENS if reasons else DEFAULT_MAX_TOKENS

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, **self._sampling}

    @property
    def provider(self) -> str | None:
        prefix, colon, _ = self.name.partition(":")
        return prefix if colon and prefix in PROVIDERS else None

    @property
    def bare_name(self) -> str:
        """The name without its provider prefix."""
        return self.name.removeprefix(f"{self.provider}:")

    @property
    def base_url(self) -> str | None:
        return self._base_url or (None if self._name else config().model_url)

    @property
    def key_variable(self) -> str | None:
        return self._key_variable or (DEFAULT_SERVER_KEY if self.base_url and not self._base_url else None)

    @property
    def requires_key(self) -> bool:
        """Whether its server needs a key. Only a variable that the flow names makes one required."""
        return self.key_variable not in (None, DEFAULT_SERVER_KEY)

    @property
    def price(self) -> Tariff | None:
        if self._price:
            return self._price
        if not self._name and (rates := config().model_price):
            return _parse_price(rates)
        if not self.has_name or self.provider is None:
            return None
        from workflow.calls.price_table import list_price  # the table is slow to import

        return list_price(self.provider, self.bare_name)

    def complete(self, conversation: Conversation) -> Completion:
        """Raises `CallFailed` if no answer came."""
        from workflow.calls.providers import complete  # the SDKs are slow to import

        return complete(self, conversation)


class StandIn(Model):
    """A function in a model's place, for demonstrations. Records and pages name it as a stand-in."""

    stand_in = True
    CHARACTERS_PER_TOKEN = 4

    def __init__(
        self,
        name: str,
        respond: Callable[[str, str], str | Message] | None = None,
        *,
        price: Price,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        limits: Sequence[Limit] = (),
    ) -> None:
        """`respond` takes the prompt's name and its rendered text. To see each message, override `answer`."""
        super().__init__(name, max_tokens=max_tokens, price=price, limits=limits)
        self._respond = respond

    def answer(self, conversation: Conversation) -> Message:
        reply = self._respond(conversation.prompt_name, conversation.text) if self._respond else ""
        return reply if isinstance(reply, Message) else Message(role="assistant", text=reply)

    def complete(self, conversation: Conversation) -> Completion:
        whole = self.answer(conversation)
        reply = whole.model_copy(update={"text": whole.text[: self.max_tokens * self.CHARACTERS_PER_TOKEN]})
        written = reply.text + "".join(call.model_dump_json() for call in reply.tool_calls)
        tokens_in, tokens_out = (-(-len(part) // self.CHARACTERS_PER_TOKEN) for part in (conversation.text, written))
        finish_reason = "length" if reply != whole else "tool_call" if reply.tool_calls else "stop"
        return Completion(reply, self.name, finish_reason, Usage(tokens_in, min(tokens_out, self.max_tokens)))


Models = Model | Sequence[Model]  # of several, the first that fits the budget; the choice is recorded


def candidates(models: Models) -> list[Model]:
    found = [models] if isinstance(models, Model | str) else list(models)
    if not all(isinstance(model, Model) for model in found):
        raise Fatal('`model` takes a Model, such as Model("openai:gpt-4o-mini"), or a list of them')
    return found or [Model()]


@cache
def _reasons_by_default(name: str) -> bool:
    name = name.lower().rpartition("/")[2]  # gateways put the maker's name first
    if name.startswith("claude"):
        from pydantic_ai.profiles.anthropic import anthropic_model_profile  # slow to import

        return (anthropic_model_profile(name) or {}).get("thinking_enabled_by_default", False)
    return is_openai_reasoning_model(name) or _REASONS_BY_DEFAULT.search(name) is not None


def _parse_price(rates: str) -> Price:
    try:
        input, output = rates.split(",")
        return Price(input=input, output=output)
    except ValueError:
        raise Fatal("VIDIMA_MODEL_PRICE must be `input,output`, in dollars for a million tokens") from None


def preload_providers() -> None:
    """Import the SDKs of the known models, which takes seconds, so that no forked process has to."""
    default = [(config().model, config().model_url)] if config().model else []
    for name, base_url in [*_named, *default]:
        provider = str(name).partition(":")[0]
        import_module("workflow.calls.providers")
        import_module(f"pydantic_ai.models.{provider if provider in PROVIDERS and not base_url else 'openai'}")
