"""Evals. Cases run in memory, so they use none of production's queue or budgets and appear in none of its figures."""
