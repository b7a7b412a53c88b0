"""Keys, canonical JSON and signed statements."""
