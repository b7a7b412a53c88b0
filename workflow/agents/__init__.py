"""Agents: a model that chooses tools, built from ordinary nodes, routes and gates."""
