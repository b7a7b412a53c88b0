"""Sending checkpoints to where the database's owner cannot reach them: a folder or URL, in VIDIMA_CHECKPOINTS."""

import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from audit.log.checkpoints import SUFFIX, verified_checkpoint
from audit.models import Log
from workflow.config import config
from workflow.engine import clock
from workflow.errors import Refused
from workflow.signing.keys import keyring
from workflow.whole_files import write_whole

TIMEOUT_SECONDS = 30


def checkpoint_folder() -> Path | None:
    place = config().checkpoints
    return Path(place).expanduser() if place and "://" not in place else None


def publish() -> None:
    """Send the newest checkpoint, unless it has gone already. Sending one twice does no harm."""
    place = config().checkpoints
    if not place or not (log := Log.objects.filter(id=Log.ID).first()):
        return
    checkpoint = verified_checkpoint(log.note, keyring().trusted)
    if checkpoint.size == log.published_size:
        return
    try:
        if folder := checkpoint_folder():
            folder.mkdir(parents=True, exist_ok=True)
            # With the root in its name, a log that was rolled back cannot overwrite the proof of it.
            path = folder / f"{checkpoint.size:012}-{checkpoint.root.hex()[:16]}{SUFFIX}"
            write_whole(path, log.note.encode())
            path.chmod(0o644)
        else:
            _post(place, log.note)
    except (OSError, HTTPException) as error:
        # Without the address, which may hold a secret.
        why = getattr(error, "strerror", None) or getattr(error, "reason", type(error).__name__)
        raise Refused(f"The checkpoint could not be sent to VIDIMA_CHECKPOINTS: {why}.") from None
    Log.objects.filter(id=Log.ID).update(published_size=checkpoint.size, published_at=clock.now())


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A followed redirect would drop the checkpoint, keep the token, and look like success."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _post(url: str, note: str) -> None:
    if not url.startswith(("http://", "https://")):
        raise Refused("VIDIMA_CHECKPOINTS must be a folder, or a URL that starts with https:// or http://.")
    headers = {"Content-Type": "text/plain; charset=utf-8"}
    if token := config().checkpoints_token:
        headers["Authorization"] = f"Bearer {token.get_secret_value()}"
    request = urllib.request.Request(url, note.encode(), headers)
    urllib.request.build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
