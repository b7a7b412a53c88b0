import os
import re

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,200}):[^\s/@]{1,200}@")
_SHORTEST_SECRET = 8

_named_as_keys: set[str] = set()


def key_in(variable: str) -> str:
    """The API key in an environment variable, which is scrubbed from then on whatever it is called."""
    _named_as_keys.add(variable)
    return os.environ.get(variable, "").strip()


def scrub(text: str) -> str:
    """Error text without the secrets of this process's environment, which services like to repeat."""
    for name, value in os.environ.items():
        if len(secret := value.strip()) >= _SHORTEST_SECRET and (_SECRET_NAME.search(name) or name in _named_as_keys):
            text = text.replace(secret, f"[{name}]")
    return _URL_PASSWORD.sub(r"\1:[password]@", text)
