"""Each provider's own SDK, with its retries off: the engine owns those."""

import os
import threading
from functools import lru_cache
from typing import NamedTuple, cast
from urllib.parse import urlsplit

import httpx2
from pydantic_ai.models import Model as Client
from pydantic_ai.settings import ModelSettings

from workflow.calls.errors import ModelRefused
from workflow.calls.models import DEFAULT_SERVER_KEY, PROVIDERS, Model
from workflow.calls.secrets import key_in

SELF_HOSTED = "self-hosted"
KEY_VARIABLES = {
    "openai": ("OPENAI_API_KEY",),
    "anthropic": ("ANTHROPIC_API_KEY",),
    "google": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
}
URL_VARIABLES = {"openai": "OPENAI_BASE_URL", "anthropic": "ANTHROPIC_BASE_URL", "google": "GOOGLE_GEMINI_BASE_URL"}

_building = threading.Lock()


class Address(NamedTuple):
    provider: str
    url: str | None
    key: str


def client_for(model: Model, http: httpx2.AsyncClient) -> Client:
    address = _address(model)
    if not (address.key.isascii() and address.key.isprintable()):
        raise ModelRefused(f"the API key in {key_source(model)} has a character that no key has; paste it again")
    with _building:  # or a hundred threads would each build the first
        return _client(address, model.bare_name, http)


def settings_for(model: Model) -> ModelSettings:
    settings = cast(ModelSettings, dict(model.settings))
    if model.provider == "anthropic" and not model.base_url and settings.keys() & {"temperature", "top_p", "top_k"}:
        # The SDK's own version of the API has no sampling settings, so they would be dropped.
        settings["extra_headers"] = {"anthropic-version": "2023-06-01"}
    return settings


def key_source(model: Model) -> str:
    """Where the model's key comes from, or should."""
    if model.key_variable:
        return model.key_variable
    if model.base_url or model.provider is None:
        return "the variable named by `key_variable=`"
    variables = KEY_VARIABLES[model.provider]
    return next(filter(key_in, variables), variables[0])


def _address(model: Model) -> Address:
    if model.base_url:
        if urlsplit(model.base_url).scheme not in ("http", "https"):
            raise ModelRefused(f"the server of {model.name} needs a URL such as http://localhost:11434/v1")
        # A provider's own key is never sent to another server.
        is_optional = model.key_variable in (None, DEFAULT_SERVER_KEY)
        key = key_in(model.key_variable) if model.key_variable else ""
        return Address(SELF_HOSTED, model.base_url, (key or "unused") if is_optional else _key(model))
    if model.provider is None:
        prefixes = ", ".join(f"{provider}:" for provider in PROVIDERS)
        raise ModelRefused(
            f"{model.name} names no provider; begin it with one of {prefixes}, "
            "or give its server as `base_url=` or VIDIMA_MODEL_URL"
        )
    return Address(model.provider, os.environ.get(URL_VARIABLES[model.provider]) or None, _key(model))


def _key(model: Model) -> str:
    if key := key_in(key_source(model)):
        return key
    raise ModelRefused(f"{model.name} needs an API key; set {key_source(model)} where the workers run")


@lru_cache(maxsize=64)
def _client(address: Address, name: str, http: httpx2.AsyncClient) -> Client:
    build = {"anthropic": _anthropic, "google": _google}.get(address.provider, _chat_completions)
    return build(address, name, http)


def _chat_completions(address: Address, name: str, http: httpx2.AsyncClient) -> Client:
    from openai import AsyncOpenAI
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.profiles.openai import OpenAIModelProfile
    from pydantic_ai.providers.openai import OpenAIProvider

    sdk = AsyncOpenAI(base_url=address.url, api_key=address.key, http_client=http, max_retries=0)
    # Ollama ignores `max_completion_tokens`, and a reservation rests on the limit.
    elsewhere = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=False, supports_json_schema_output=True)
    profile = elsewhere if address.provider == SELF_HOSTED else None
    return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=sdk), profile=profile)


def _anthropic(address: Address, name: str, http: httpx2.AsyncClient) -> Client:
    from anthropic import AsyncAnthropic
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    sdk = AsyncAnthropic(base_url=address.url, api_key=address.key, http_client=http, max_retries=0)
    return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=sdk))


def _google(address: Address, name: str, http: httpx2.AsyncClient) -> Client:
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    # This SDK retries only when it is given options for it.
    return GoogleModel(name, provider=GoogleProvider(api_key=address.key, base_url=address.url, http_client=http))
