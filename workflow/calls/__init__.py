"""Model and tool calls."""
