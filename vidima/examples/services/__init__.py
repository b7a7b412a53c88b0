"""Payments, mail and a package registry on loopback, which give the examples an outside world with its own ledger."""
