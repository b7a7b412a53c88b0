"""Django settings for the standalone site, read from the environment."""

from vidima.settings.core import *  # noqa: F403
from vidima.settings.identity import *  # noqa: F403
from vidima.settings.mode import is_production
from vidima.settings.web import *  # noqa: F403

if is_production(ALLOWED_HOSTS):  # noqa: F405
    from vidima.settings.production import *  # noqa: F403
