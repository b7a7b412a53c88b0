"""One subcommand a file. `vidima --help` imports them all, so each imports Django inside its function."""
