"""A payments and mail service on loopback, which gives the examples an outside world with a ledger of its own."""
