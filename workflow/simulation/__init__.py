"""Threads that run in memory on the real state machine, for the test kit, replay and evals."""
