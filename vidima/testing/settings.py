"""The settings under which the kit runs a flow."""

import atexit
import shutil
import tempfile
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path

from workflow.config import config, overridden


def kit_settings(*, spot_check: bool = False) -> AbstractContextManager[None]:
    """Nothing is left to chance, and nothing is written to VIDIMA_HOME."""
    return overridden(spot_check_share=float(spot_check), workspaces=config().workspaces or _scratch())


@cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="vidima-testing-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
