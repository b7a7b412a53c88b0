"""An endpoint is what an outage pauses: one model, at one address, with one API key.

Providers limit and overload each model separately, so a pause of one leaves their others available as fallbacks.
"""

import os
import re
from typing import Protocol

URL_VARIABLES = {"openai": "OPENAI_BASE_URL", "anthropic": "ANTHROPIC_BASE_URL", "google": "GOOGLE_GEMINI_BASE_URL"}

# Only the host and port, since a URL's password, path or query may be a secret.
_HOST = re.compile(r"https?://(?:[^/?#]*@)?([\w.-]+(?::\d+)?|\[[\da-f:.]+\](?::\d+)?)(?:[/?#]|$)", re.IGNORECASE)
_OPENAI_REASONING = re.compile(r"(ft:)?(o\d|gpt-([5-9]|[1-2]\d)|codex)(?!.*(chat|search-api|audio))")


class Addressed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def provider(self) -> str | None: ...
    @property
    def base_url(self) -> str | None: ...
    @property
    def key_variable(self) -> str | None: ...
    @property
    def requires_key(self) -> bool: ...


def is_openai_reasoning_model(name: str) -> bool:
    """The o-series, and GPT-5 and later. They refuse `max_tokens`, and most need the Responses API to use tools."""
    return _OPENAI_REASONING.match(name) is not None


def endpoint_of(model: Addressed) -> str:
    """Its name, which pages, logs and metrics show."""
    url = model.base_url or (os.environ.get(URL_VARIABLES[model.provider], "") if model.provider else "")
    where = f" at {host[1].lower()}" if (host := _HOST.match(url)) else ""
    return model.name + where + (f" with {model.key_variable}" if model.requires_key else "")
