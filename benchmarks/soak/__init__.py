"""Many threads through many faults, checked against a ledger that Vidima does not keep."""
