"""Vidima beside LangGraph and DBOS: `python -m benchmarks.speed`. The method is in docs/benchmark.md."""
