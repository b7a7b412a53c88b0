"""Evals: cases, mostly from real threads, run in memory and so apart from production's queue, budgets and figures."""
