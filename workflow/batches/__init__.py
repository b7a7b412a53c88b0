"""Batches: start one thread for each row of a file, and export the results."""
