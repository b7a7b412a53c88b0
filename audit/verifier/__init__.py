"""Checks of a history that need no Django, database, settings or network. Each raises `Unverified`."""
