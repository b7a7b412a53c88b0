"""Django settings for the standalone site, read from the environment."""

from vidima.settings.core import *  # noqa: F403
from vidima.settings.identity import *  # noqa: F403
from vidima.settings.web import *  # noqa: F403
