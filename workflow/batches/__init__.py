"""Many threads from one file: a format's module reads a `Table`, `checking` makes inputs, `starting` threads."""
