from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workflow.calls.prices import Price
from workflow.config import config
from workflow.errors import Fatal


@dataclass(frozen=True)
class Completion:
    text: str
    answered_by: str
    finish_reason: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0


class Model:
    """`name` is "provider:model"; with `base_url`, a model on a chat-completions server. Default: VIDIMA_MODEL."""

    stand_in = False

    def __init__(
        self,
        name: str | None = None,
        *,
        base_url: str | None = None,
        max_tokens: int = 1024,
        price: Price | None = None,
    ) -> None:
        self._name, self._base_url, self._price = name, base_url, price
        self.max_tokens = max_tokens

    @staticmethod
    def configured() -> bool:
        """Whether VIDIMA_MODEL names a default model."""
        return config().model is not None

    @property
    def name(self) -> str:
        if name := self._name or config().model:
            return name
        raise Fatal("no model is named; set VIDIMA_MODEL, or pass `model=`")

    @property
    def base_url(self) -> str | None:
        return self._base_url or (None if self._name else config().model_url)

    @property
    def price(self) -> Price | None:
        if self._price or self._name or not (rates := config().model_price):
            return self._price
        try:
            input, output = rates.split(",")
            return Price(input=input, output=output)
        except ValueError:
            raise Fatal("VIDIMA_MODEL_PRICE must be `input,output`, in dollars for a million tokens") from None

    def complete(self, prompt_name: str, text: str, schema: dict[str, Any] | None) -> Completion:
        from workflow.calls.providers import complete  # the SDKs are slow to import

        return complete(self, text, schema)


class StandIn(Model):
    """A function in a model's place, for demonstrations. Records and pages name it as a stand-in."""

    stand_in = True
    CHARACTERS_PER_TOKEN = 4

    def __init__(self, name: str, respond: Callable[[str, str], str], *, price: Price, max_tokens: int = 1024) -> None:
        """`respond` takes the prompt's name and its rendered text."""
        super().__init__(name, max_tokens=max_tokens, price=price)
        self._respond = respond

    def complete(self, prompt_name: str, text: str, schema: dict[str, Any] | None) -> Completion:
        whole = self._respond(prompt_name, text)
        reply = whole[: self.max_tokens * self.CHARACTERS_PER_TOKEN]
        tokens_in, tokens_out = (-(-len(part) // self.CHARACTERS_PER_TOKEN) for part in (text, reply))
        return Completion(reply, self.name, "stop" if reply == whole else "length", tokens_in, tokens_out)


Models = Model | Sequence[Model]  # of several, the first that fits the budget; the choice is recorded
