"""Evidence bundles: one thread, with all that is needed to check it away from the server."""
