"""Readers of the files that start a batch."""
