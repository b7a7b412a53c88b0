"""Runs a pydantic-ai agent on the nodes of an `Agent`. This package is slow to import."""
