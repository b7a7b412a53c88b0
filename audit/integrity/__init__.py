"""Verifying the whole database: the log, every chain, and the rows that pages show."""
