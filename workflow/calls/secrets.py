import os
import re

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)([^\s:/@]{0,200}):[^\s/@]{1,200}@")
_SHORTEST_SECRET = 8


def scrub(text: str) -> str:
    """Error text without the secrets of this process's environment, which services like to repeat."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_NAME.search(name):
            text = text.replace(value, f"[{name}]")
    return _URL_PASSWORD.sub(r"\1:[password]@", text)
