"""Files that belong to a thread, kept in git."""
