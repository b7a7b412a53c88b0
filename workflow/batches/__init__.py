"""Many threads from one file: `files` reads a `Table`, `checking` makes inputs of it, and `starting` threads."""
