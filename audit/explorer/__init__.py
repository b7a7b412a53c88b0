"""The audit pages: one thread's story, and paths and costs across threads."""
