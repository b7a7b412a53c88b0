"""Requests to the ledger. They raise `NotPerformed` only where it is certain that the ledger did nothing."""

from datetime import timedelta
from http import HTTPStatus
from typing import Any

import urllib3
from pydantic_core import to_jsonable_python

from vidima import Limit, NotPerformed

from . import folder

# The ledger refuses what exceeds these. Vidima keeps to them, across all threads, flows and workers.
LIMITS = [
    Limit("ledger", rate=5, per=timedelta(seconds=1)),
    Limit("ledger_vendor", at_once=1, key=lambda state: state.vendor),
]


def erp_url() -> str:
    try:
        return (folder() / "erp.url").read_text()
    except FileNotFoundError:
        raise NotPerformed("The ERP is not running. Start it with `python -m vidima.examples.payables.erp`.") from None


def request(action: str, **values: object) -> Any:
    try:
        with urllib3.PoolManager(retries=False, timeout=30) as http:
            response = http.request("POST", f"{erp_url()}/ledger/{action}", json=to_jsonable_python(values))
    except urllib3.exceptions.NewConnectionError as error:
        raise NotPerformed("The ledger cannot be reached.", retry_in=timedelta(seconds=5)) from error
    if response.status == HTTPStatus.TOO_MANY_REQUESTS:
        raise NotPerformed(response.json(), retry_in=timedelta(seconds=1))
    if response.status == HTTPStatus.CONFLICT:
        raise NotPerformed(response.json(), retry=False)
    if response.status != HTTPStatus.OK:
        raise RuntimeError(f"The ledger answered {response.status}.")
    return response.json()
