"""Keeps the tables of `audit.models.index` in step with the threads, away from the engine's commit."""
