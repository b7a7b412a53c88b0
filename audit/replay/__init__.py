"""Running today's code on what a thread recorded. No model, tool or effect is reached, and nothing is written."""
