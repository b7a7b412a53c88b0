"""A thread in memory, moved by the engine's own rules. The test kit, replay and evals stand on it."""
