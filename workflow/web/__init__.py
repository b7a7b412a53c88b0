"""The operator's pages, and the parts that every app's pages are built from."""
