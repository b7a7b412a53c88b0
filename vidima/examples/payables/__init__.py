"""Accounts payable, from a scanned invoice to its payment. It uses Vidima's public names alone.

flow.py     the flow, and the schedule that empties the inbox
reader.py   the agent that reads a scan, and its stand-in model
vendor.py   the child flow that checks a new vendor
ledger.py   the ledger's client, and its limits
v2.py       the next version of the flow
erp.py      the outside world: the ledger, and an MCP server of orders
samples.py  its made-up vendors, orders and scans
"""

from pathlib import Path

from vidima import home


def folder() -> Path:
    """It holds the inbox, the sample scans, the ledger's books and the ERP's address."""
    return home() / "examples" / "payables"
